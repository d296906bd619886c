"""Follows a run's folder for its views, at a cost that depends on what is new and not on the run's length."""

import base64
import itertools
import math
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from operator import itemgetter
from typing import Any

from nbfinetune.api.charts import Chart, charts_of, parent_curve
from nbfinetune.notebook.live.next_steps import handle_of, next_steps
from nbfinetune.runs.events import NOT_CURVES, Event, History, is_evaluation
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.rollouts import rollouts_at
from nbfinetune.runs.rows import rows_at
from nbfinetune.runs.status import status_of
from nbfinetune.runs.symptoms import HARDWARE_WINDOW, symptoms

Message = dict[str, Any]
"""What static/view.js takes."""
OF_A_STEP: dict[str, Callable[[RunFolder, int], Any]] = {"rollouts": rollouts_at, "rows": rows_at}
"""What a view may ask about one step."""
_DRAWN_SAMPLES = 1000
_SKETCHED_STEPS = 2000
_PACES = 50  # the steps from which the time left is told


def _column(rows: list[Event], name: str) -> str:
    """As doubles: printing and parsing half a million numbers would be most of opening a long run."""
    numbers = list(map(itemgetter(name), rows))
    try:
        doubles = array("d", numbers)
    except TypeError:
        doubles = array("d", [value if isinstance(value, int | float) else math.nan for value in numbers])
    return base64.b64encode(doubles).decode()


def _curves(rows: list[Event]) -> list[Event]:
    """An event for each set of steps, with the metrics that were logged at just those."""
    curves: dict[str, list[tuple[str, str]]] = {}
    latest: Event = {}
    for row in rows:
        latest |= row
    every_step = _column(rows, "step")
    for name, value in latest.items():
        if name in NOT_CURVES or not isinstance(value, int | float | None):
            continue
        try:
            steps, values = every_step, _column(rows, name)
        except KeyError:
            having = [row for row in rows if name in row]
            steps, values = _column(having, "step"), _column(having, name)
        curves.setdefault(steps, []).append((name, values))
    return [{"kind": "curves", "steps": steps, "values": values} for steps, values in curves.items()]


class Sample:
    """Items of a growing sequence, evenly spaced in `key`, and its last: at most `limit` and one."""

    def __init__(self, limit: int, key: str) -> None:
        self._limit, self._key, self._gap = limit, key, -1.0
        self._kept: list[Event] = []
        self._last: list[Event] = []

    def extend(self, items: list[Event]) -> None:
        if not items:
            return
        self._take(items)
        while len(self._kept) > self._limit:
            places = [item[self._key] for item in self._kept]
            self._gap = max(1.5 * self._gap, (max(places) - min(places)) / self._limit)
            crowded, self._kept = self._kept, []
            self._take(crowded)
        self._last = [] if self._kept[-1] is items[-1] else items[-1:]

    def items(self) -> list[Event]:
        return self._kept + self._last

    def _take(self, items: list[Event]) -> None:
        kept, key, gap = self._kept, self._key, self._gap
        for item in items:
            if not kept or abs(item[key] - kept[-1][key]) > gap:  # a clock can be set back
                kept.append(item)


class _Steps:
    """Two samples, or thinning the many training rows would lose the few with an evaluation."""

    def __init__(self, rows: list[Event]) -> None:
        self.training, self.evaluation = Sample(1000, "step"), Sample(200, "step")
        self.extend(rows)

    def extend(self, rows: list[Event]) -> None:
        self.training.extend([row for row in rows if "loss" in row or not is_evaluation(row)])
        self.evaluation.extend([row for row in rows if is_evaluation(row)])


class Feed:
    def __init__(self, folder: RunFolder, may_sketch: bool = False) -> None:
        """A sketch reads only some of a long run's steps so far, in a fraction of the time."""
        self.folder, self.created = folder, folder.created()
        self.status, self._parent = status_of(folder), parent_curve(folder)
        self.history = History(folder, _DRAWN_SAMPLES, _SKETCHED_STEPS if may_sketch else None)
        self.is_sketch = self.history.thinned
        # By node, or thinning samples that come in turns would lose a node altogether.
        self._hardware: dict[int, Sample] = {}
        self._latest_hardware: deque[Event] = deque(maxlen=HARDWARE_WINDOW)
        self._sample_hardware()
        self._sampled: _Steps | None = None
        self.symptoms = symptoms(self.history, self._latest_hardware)

    @property
    def state(self) -> str:
        return self.status.state

    @property
    def is_removed(self) -> bool:
        return self.folder.created() != self.created

    def poll(self) -> Message | None:
        """A message with what is new, or None if nothing is."""
        # The status first: once it says that the run has ended, every event is already written.
        before, self.status = self.status, status_of(self.folder)
        events = self.history.update()
        self._sample_hardware()
        if any(event.get("kind") == "start" for event in events):
            self._sampled = None
        elif self._sampled:
            self._sampled.extend([event for event in events if event.get("kind") == "metrics"])
        if events:
            self.symptoms = symptoms(self.history, self._latest_hardware)
        return self.message(events) if events or self.status != before else None

    def message(self, events: list[Event] | None = None) -> Message:
        status = {"name": self.folder.name, **asdict(self.status), "symptoms": list(self.symptoms.values())}
        return {
            "events": events or [],
            "status": status
            | {"next": next_steps(self.folder, self.status), "handle": handle_of(self.folder)},
        }

    def from_start(self) -> Message:
        """A message that brings an empty chart up to the last poll."""
        history, rows = self.history, self._rows()
        events = [
            *([{"kind": "parent", **self._parent}] if self._parent else []),
            {"kind": "start", "step": history.step, "max_steps": history.max_steps},
            *_curves(rows),
            # Their numbers are in the curves already. These bring the pace, and the confusion matrix.
            *({"kind": "metrics", **history.rows[step]} for step in history.evaluated[-1:]),
            *({"kind": "metrics", **row} for row in rows[-_PACES:]),
            *self._hardware_samples(),
            *history.samples.values(),
            *history.notes,
            {"kind": "phase", "phase": history.phase},
        ]
        return {**self.message(events), "from_start": True, "sketch": self.is_sketch}

    def charts(self) -> list[Chart]:
        """With a bounded number of points."""
        evaluations = [
            {key: value for key, value in row.items() if key == "step" or key.startswith("eval_")}
            for row in self._steps.evaluation.items()
        ]
        apart = {key for row in evaluations for key in row} - {"step"}
        training = [
            {key: row[key] for key in row if key not in apart} for row in self._steps.training.items()
        ]
        rows = sorted([*training, *evaluations], key=lambda row: row["step"])
        return charts_of(rows, self._hardware_samples(), self.history.max_steps, self._parent)

    def latest_scores(self) -> dict[str, float | None]:
        last = [*self._steps.training.items()[-1:], *self._steps.evaluation.items()[-1:]]
        name = "reward" if any("reward" in row or "eval_reward" in row for row in last) else "loss"
        return {key: row[key] for key in (name, f"eval_{name}") for row in last if key in row}

    def _rows(self) -> list[Event]:
        rows = self.history.rows
        return [rows[step] for step in sorted(rows)]

    def _sample_hardware(self) -> None:
        # A sample a second adds up over days, so the kernel does not keep them all.
        new = self.history.hardware
        for node, samples in itertools.groupby(new, lambda sample: sample.get("node", 0)):
            self._hardware.setdefault(node, Sample(_DRAWN_SAMPLES, "time")).extend(list(samples))
        self._latest_hardware.extend(new[-HARDWARE_WINDOW:])
        new.clear()

    def _hardware_samples(self) -> list[Event]:
        return [event for sample in self._hardware.values() for event in sample.items()]

    @property
    def _steps(self) -> _Steps:
        """Made when first needed, since only the kernel's picture needs it."""
        self._sampled = self._sampled or _Steps(self._rows())
        return self._sampled
