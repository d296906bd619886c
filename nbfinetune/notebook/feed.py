"""Follows a run's folder for its views, at a cost that depends on what is new and not on the run's length."""

from dataclasses import asdict
from typing import Any

from nbfinetune.notebook.charts import Chart, charts_of
from nbfinetune.runs.events import Event, History
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of

# What static/curves.js reads from a metrics event.
_DRAWN = frozenset(
    {"step", "step_seconds", "loss", "learning_rate", "grad_norm", "tokens_per_second"}
    | {"eval_loss", "eval_accuracy", "eval_macro_f1", "eval_confusion"}
)


class Sample:
    """Evenly spaced items of a growing sequence, and its last: at most `limit` and one."""

    def __init__(self, limit: int) -> None:
        self._limit, self._stride, self._count = limit, 1, 0
        self._kept: list[Event] = []
        self._last: list[Event] = []

    def add(self, item: Event) -> None:
        self._last = [item]
        if self._count % self._stride == 0:
            self._kept.append(self._last.pop())
        self._count += 1
        if len(self._kept) > self._limit:
            self._kept, self._stride = self._kept[::2], self._stride * 2

    def items(self) -> list[Event]:
        return self._kept + self._last


class Feed:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.status = status_of(folder)
        self.history = History(folder)
        # By node, or thinning samples that come in turns would lose a node altogether.
        self._hardware: dict[int, Sample] = {}
        self._sample_hardware()
        self._sample_rows()

    def poll(self) -> dict[str, Any] | None:
        """A message for the chart module with what is new, or None if nothing is."""
        # The status first: once it says that the run has ended, every event is already written.
        before, self.status = self.status, status_of(self.folder)
        events = self.history.update()
        self._sample_hardware()
        if any(event.get("kind") == "start" for event in events):
            self._sample_rows()
        else:
            for event in events:
                if event.get("kind") == "metrics":
                    self._sample_row(event)
        return self.message(events) if events or self.status != before else None

    def message(self, events: list[Event]) -> dict[str, Any]:
        return {"events": events, "status": {"name": self.folder.name, **asdict(self.status)}}

    def from_start(self) -> dict[str, Any]:
        """A message that brings an empty chart up to the last poll."""
        history = self.history
        events = [
            {"kind": "start", "step": 0, "max_steps": history.max_steps},
            *(
                {"kind": "metrics", **{key: value for key, value in row.items() if key in _DRAWN}}
                for _, row in sorted(history.rows.items())
            ),
            {"kind": "start", "step": history.step, "max_steps": history.max_steps},
            *self._hardware_samples(),
            *history.notes,
            {"kind": "phase", "phase": history.phase},
        ]
        return {**self.message(events), "from_start": True}

    def charts(self) -> list[Chart]:
        """With a bounded number of points."""
        rows = [*self._training.items(), *self._evaluation.items()]
        rows.sort(key=lambda row: row["step"])
        return charts_of(rows, self._hardware_samples(), self.history.max_steps)

    def latest_losses(self) -> dict[str, float | None]:
        last = [*self._training.items()[-1:], *self._evaluation.items()[-1:]]
        return {key: row[key] for row in last for key in ("loss", "eval_loss") if key in row}

    def _sample_hardware(self) -> None:
        # A sample a second adds up over days, so the kernel does not keep them all.
        for event in self.history.hardware:
            self._hardware.setdefault(event.get("node", 0), Sample(1000)).add(event)
        self.history.hardware.clear()

    def _hardware_samples(self) -> list[Event]:
        return [event for sample in self._hardware.values() for event in sample.items()]

    def _sample_rows(self) -> None:
        self._training, self._evaluation = Sample(1000), Sample(200)
        for _, row in sorted(self.history.rows.items()):
            self._sample_row(row)

    def _sample_row(self, row: Event) -> None:
        # Apart, or thinning the many training rows would lose the few with an evaluation.
        if "loss" in row:
            self._training.add({key: row[key] for key in row if not key.startswith("eval_")})
        if scores := {key: row[key] for key in row if key.startswith("eval_")}:
            self._evaluation.add({"step": row["step"], **scores})
