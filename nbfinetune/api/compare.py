"""Several runs on one chart, with a table of what differs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nbfinetune import hooks
from nbfinetune.api.charts import overlay
from nbfinetune.api.run import Run
from nbfinetune.api.standings import as_text, settings_of, standings
from nbfinetune.errors import InputError
from nbfinetune.runs.events import History
from nbfinetune.runs.folder import RunFolder, home
from nbfinetune.runs.status import status_of
from nbfinetune.runs.sweeps import members

if TYPE_CHECKING:
    import pandas
    import plotly.graph_objects


class Comparison:
    """What `compare` returns. Displayed, it is a live chart of all its runs."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = list(runs)
        self._name: str | None = None

    @property
    def runs(self) -> list[Run]:
        return [run for run in self._runs if not run._is_removed]

    @property
    def best(self) -> Run | None:
        """The finished run with the best eval loss or reward; or training's, if none has eval data."""
        place = self._standings()["best"]
        return None if place is None else self.runs[place]

    @property
    def table(self) -> "pandas.DataFrame":
        """A row for each run: its status and step, the settings that differ, and its final scores."""
        import pandas

        table = self._standings()
        rows = [row | row["settings"] | row["scores"] for row in table["rows"]]
        columns = dict.fromkeys(["status", "step", *table["settings"], *table["scores"]])
        index = pandas.Index([row["name"] for row in table["rows"]], name="run")
        return pandas.DataFrame(rows, index=index, columns=list(columns))

    def figure(self) -> "plotly.graph_objects.Figure":
        """The curves as they stand, as an ordinary Plotly figure."""
        return overlay(self._name or "Comparison", [run._folder for run in self.runs])

    def _standings(self) -> dict[str, Any]:
        folders = [RunFolder(run.folder) for run in self.runs]
        statuses = [status_of(folder) for folder in folders]  # before the events: see Feed.poll
        return standings(
            [(History(f, most_samples=1), s, settings_of(f)) for f, s in zip(folders, statuses, strict=True)]
        )

    def __repr__(self) -> str:
        return as_text(self._standings())

    def _ipython_display_(self) -> None:
        hooks.show(self)


def _each(given: Any) -> Iterator[Run]:
    if isinstance(given, Comparison):
        yield from given.runs
    elif isinstance(given, str) and not RunFolder.find(given) and (swept := members(home() / "runs", given)):
        yield from (Run(folder.path) for folder in swept.values())
    elif isinstance(given, str | os.PathLike):
        yield Run(given)
    elif isinstance(given, Iterable):
        for item in given:
            yield from _each(item)
    else:
        raise InputError(f"compare() takes runs, sweeps or their names, not a {type(given).__name__}.")


def compare(*runs: Any) -> Comparison:
    """Overlays the curves of runs, and lists the settings that differ with the final scores.

    Each argument is a Run, a Sweep, the name of one, or a list of those.
    """
    if not (found := {run.folder: run for run in _each(runs)}):
        raise InputError('compare() needs runs, or their names: compare("first", "second").')
    return Comparison(list(found.values()))
