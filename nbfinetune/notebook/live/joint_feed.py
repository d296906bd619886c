"""Follows several runs for one view: a comparison, or a sweep."""

from collections.abc import Sequence
from typing import Any

from nbfinetune.api.charts import Chart, overlaid
from nbfinetune.api.standings import as_cells, settings_of, standings
from nbfinetune.notebook.live.feed import Feed, Message
from nbfinetune.notebook.live.next_steps import next_steps
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.sweeps import joint_state

_OVERLAID = ("parent", "start", "curves", "metrics")


class JointFeed:
    def __init__(self, folders: Sequence[RunFolder], sweep: str | None, may_sketch: bool = False) -> None:
        self._sweep = sweep
        self._feeds = [Feed(folder, may_sketch) for folder in folders]
        self.is_sketch = any(feed.is_sketch for feed in self._feeds)
        self._settings: dict[tuple[RunFolder, bool], dict[str, Any]] = {}
        self._rank()

    @property
    def state(self) -> str:
        return joint_state(feed.status for feed in self._feeds)

    def poll(self) -> Message | None:
        count, self._feeds = len(self._feeds), [feed for feed in self._feeds if not feed.is_removed]
        news = [feed.poll() for feed in self._feeds]
        if len(self._feeds) == count and not any(news):
            return None
        self._rank()
        return self.message(news) if len(self._feeds) == count else self.from_start()

    def message(self, news: Sequence[Message | None] = ()) -> Message:
        table = self.standings
        states = ["halved" if feed.status.halved else feed.state for feed in self._feeds]
        going = [feed.status for feed in self._feeds if not feed.status.ended]
        best = None if table["best"] is None else self._feeds[table["best"]]
        return {
            "runs": [[e for e in new["events"] if e.get("kind") in _OVERLAID] if new else [] for new in news],
            "status": {
                "name": self._sweep or "Comparison",
                "state": self.state,
                "pending": "stopping" if going and all(status.pending for status in going) else None,
                "next": next_steps(best.folder, best.status) if best else [],
                "is_sweep": self._sweep is not None,
                "states": states,
                "errors": [row["error"] for row in table["rows"]],
                "cells": as_cells(table),
                "settings": len(table["settings"]),
                "best": table["best"],
                "verdict": table["verdict"],
            },
        }

    def from_start(self) -> Message:
        starts = [feed.from_start() for feed in self._feeds]
        return {**self.message(starts), "from_start": True, "sketch": self.is_sketch}

    def charts(self) -> list[Chart]:
        return overlaid({feed.folder.name: feed.charts() for feed in self._feeds})

    def _rank(self) -> None:
        self.standings = standings([(f.history, f.status, self._settings_of(f.folder)) for f in self._feeds])

    def _settings_of(self, folder: RunFolder) -> dict[str, Any]:
        # They change once, when the plan is made.
        if (key := (folder, folder.plan_file.exists())) not in self._settings:
            self._settings[key] = settings_of(folder)
        return self._settings[key]
