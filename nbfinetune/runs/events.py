"""Events: lines of JSON that a run's processes append, and the one reader of them.

Each has `kind` and `time`. The kinds:

    phase       phase: what the run is doing (downloading, tokenising, loading, compiling, training, ...)
    note        text, and level: info, warning (about a choice that the user made) or error
    start       step: where this attempt begins; max_steps
    metrics     step, and loss, learning_rate, tokens_per_second, ... or eval_loss, ...
    samples     step, answers: [{prompt, answer}]
    checkpoint  step
    end         state: finished or stopped
    hardware    cpu_percent, memory_gib, gpus: [{index, utilization, memory_gib, total_gib}];
                under Slurm also node (its number), host, disk_mib_per_second, network_mib_per_second
"""

import json
import math
import re
import time
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from nbfinetune.runs.folder import RunFolder

Event = dict[str, Any]
Cursor = dict[str, int]
"""How many bytes of each file have been read. Start with an empty one."""
NOT_CURVES = frozenset(
    {"kind", "attempt", "time", "step", "epoch", "tokens", "step_seconds", "eval_runtime", "peak_memory_gib"}
)
"""What a metrics event holds beside the values that are worth a chart. static/curves.js has the same."""
_FORMATS = {
    "reward": "reward {:.3f}",
    "eval_reward": "eval reward {:.3f}",
    "completions/mean_length": "length {:.1f}",
    "loss": "loss {:.4f}",
    "eval_loss": "eval loss {:.4f}",
    "accuracy": "train accuracy {:.3f}",
    "eval_accuracy": "accuracy {:.3f}",
    "reward_margin": "margin {:.3f}",
    "learning_rate": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
}
_SAMPLE, _METRICS = b'{"kind": "hardware"', b'{"kind": "metrics"'
_LATEST = 200  # lines, which thinning leaves whole
_GOLDEN = (math.sqrt(5) - 1) / 2


class EventLog:
    """The only writer of one events file."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, kind: str, **fields: Any) -> None:
        # JSON has no NaN, and a browser refuses the whole line for one.
        fields = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
        # Closing each time is what makes the line visible to other hosts on NFS.
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n")

    def phase(self, phase: str) -> None:
        self.write("phase", phase=phase)

    def note(self, text: str, level: str = "info") -> None:
        self.write("note", text=text, level=level)


def metrics_line(row: dict[str, Any], max_steps: int | None) -> str:
    values = [form.format(row[key]) for key, form in _FORMATS.items() if row.get(key) is not None]
    if "learning_rate" not in row or "loss" not in row:  # a function's own metrics, or an evaluation's
        others = [key for key in row if key not in _FORMATS and key not in NOT_CURVES]
        values += [f"{key} {row[key]:.4g}" for key in others if isinstance(row[key], int | float)]
    return "  ".join([f"step {row['step']}" + (f"/{max_steps}" if max_steps else ""), *values])


def is_evaluation(row: dict[str, Any]) -> bool:
    return "eval_loss" in row or "eval_reward" in row


def eval_cost(row: dict[str, Any]) -> float:
    """What ranks evaluations, the lowest being the best."""
    value = row["eval_reward"] if "eval_reward" in row else row["eval_loss"]
    return math.inf if value is None else -value if "eval_reward" in row else value


def parse_lines(whole: bytes) -> list[Event]:
    """The events in whole lines of a file."""
    try:
        # As one array, which is several times quicker than line by line.
        values = from_json(b"[%bnull]" % whole.replace(b"\n", b","))
    except ValueError:
        values = []
        for line in whole.splitlines():
            try:
                values.append(json.loads(line))
            except ValueError:
                continue  # a power cut can leave a block of zeros
    return [value for value in values if type(value) is dict]


def _thinned(whole: bytes, kind: bytes, most: int | None) -> bytes:
    """With about `most` of the lines of that kind, and its evaluations. The others are never parsed."""
    if not most or whole.count(b"\n") < 2 * most + _LATEST:
        return whole
    latest = len(whole)
    for _ in range(_LATEST):
        latest = whole.rfind(b"\n", 0, latest - 1) + 1
    # Evenly spread, but with no period: every nth line could miss a metric that is logged in turns.
    places = [int((n + n * _GOLDEN % 1) * latest / most) for n in range(most)]
    places += [other.end() for other in re.finditer(rb"\n(?!%b)" % re.escape(kind), whole)]
    evaluation = 0
    while evaluation := whole.find(b'"eval_', evaluation) + 1:  # several times quicker than a pattern
        places.append(evaluation)
    starts = sorted({whole.rfind(b"\n", 0, place) + 1 for place in places if place < latest})
    return b"".join([*(whole[start : whole.index(b"\n", start) + 1] for start in starts), whole[latest:]])


def read_events(
    folder: RunFolder, cursor: Cursor, most_samples: int | None = None, most_steps: int | None = None
) -> tuple[list[Event], Cursor]:
    """The events after `cursor`, attempt by attempt, each with its `attempt`; and the next cursor.

    Where `most_steps` has left steps out, an event of the kind `thinned` says so.
    """
    events, cursor = [], dict(cursor)
    for attempt in folder.attempts():
        number = attempt.number
        nodes = sorted(attempt.path.glob("node-*.jsonl"))
        for path in (attempt.preparation, attempt.events, *nodes, attempt.registration):
            key = f"{number}/{path.name}"
            try:
                with path.open("rb") as file:
                    file.seek(cursor.get(key, 0))
                    new = file.read()
            except FileNotFoundError:
                continue
            whole = new[: new.rfind(b"\n") + 1]  # the last line may be half written
            cursor[key] = cursor.get(key, 0) + len(whole)
            if path in nodes:
                kept = _thinned(whole, _SAMPLE, most_samples)
            elif len(kept := _thinned(whole, _METRICS, most_steps)) < len(whole):
                events.append({"kind": "thinned", "attempt": number})
            for event in parse_lines(kept):
                event["attempt"] = number
                events.append(event)
    return events, cursor


class History:
    """What a run's events add up to. `update()` reads only what is new."""

    def __init__(
        self, folder: RunFolder, most_samples: int | None = None, most_steps: int | None = None
    ) -> None:
        """`most_samples` thins out what one reading takes of a node's hardware samples.

        `most_steps` does so to the training steps that are there already.
        """
        self.folder, self._most_samples = folder, most_samples
        self.thinned = False  # whether `rows` lacks steps
        self.rows: dict[int, dict[str, Any]] = {}  # by step: training and eval metrics together
        self.evaluated: list[int] = []  # the steps whose rows have an evaluation
        self.samples: dict[int, Event] = {}  # by step
        self.hardware: list[Event] = []
        self.notes: list[Event] = []
        self.phase: str | None = None
        self._phase_time = 0.0  # the supervisor's file is read last, and its phases come first
        self.step = 0
        self.max_steps: int | None = None
        self._cursor: Cursor = {}
        self.first_events = self.update(most_steps)[-200:]
        """The latest of the events that were there when this was made."""

    def update(self, most_steps: int | None = None) -> list[Event]:
        """Takes in the new events, and returns them."""
        events, self._cursor = read_events(self.folder, self._cursor, self._most_samples, most_steps)
        for event in events:
            match event.get("kind"):
                case "start":
                    # An earlier attempt may have run on past the checkpoint that this one starts from.
                    self.step, self.max_steps = event["step"], event["max_steps"]
                    self.rows = {step: row for step, row in self.rows.items() if step <= self.step}
                    self.samples = {step: said for step, said in self.samples.items() if step <= self.step}
                    self.evaluated = [step for step in self.evaluated if step <= self.step]
                case "metrics":
                    self.step, row = event["step"], event.copy()
                    del row["kind"], row["attempt"]
                    if is_evaluation(row) and self.evaluated[-1:] != [self.step]:
                        self.evaluated.append(self.step)
                    self.rows[self.step] = row | self.rows[self.step] if self.step in self.rows else row
                case "samples":
                    self.samples[event["step"]] = event
                case "hardware":
                    self.hardware.append(event)
                case "note":
                    self.notes.append(event)
                case "phase" if event.get("time", 0) >= self._phase_time or event["phase"] == "training":
                    self.phase, self._phase_time = event["phase"], event.get("time", 0)
                case "thinned":
                    self.thinned = True
        return events

    def seconds_left(self) -> float | None:
        """From the pace of the last steps."""
        recent = [
            self.rows.get(step, {}).get("step_seconds") for step in range(self.step, self.step - 50, -1)
        ]
        paces = [seconds for seconds in recent if seconds]
        if not paces or self.max_steps is None:
            return None
        return sorted(paces)[len(paces) // 2] * (self.max_steps - self.step)
