"""What the user's own code can ask of its run, and tell it. Called outside a run, it is one rank alone."""

import operator
import os
import re
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.runs.events import EventLog

METRIC_NAME = re.compile(
    r"(?!(kind|time|attempt|step)$)\w[\w -]{0,99}([./]\w[\w -]{0,49}){0,3}"
)  # as MLflow's


class Inside:
    """The run that this process is a rank of."""

    log: EventLog | None = None
    """Rank 0's alone."""
    output = Path("output")
    step: int | None = None
    """The latest in this attempt's chart."""

    @classmethod
    def start(cls, step: int, max_steps: int | None) -> None:
        cls.step = step
        if cls.log:
            cls.log.write("start", step=step, max_steps=max_steps)

    @classmethod
    def phase(cls, phase: str) -> None:
        if cls.log:
            cls.log.phase(phase)


def rank() -> int:
    """This process's number among all ranks, from 0."""
    return int(os.environ.get("RANK", 0))


def local_rank() -> int:
    """Its number on its node, which is also that of its GPU."""
    return int(os.environ.get("LOCAL_RANK", 0))


def world_size() -> int:
    """How many ranks there are, on all nodes."""
    return int(os.environ.get("WORLD_SIZE", 1))


def output_dir() -> Path:
    """A folder that all ranks share and a resume finds again. Afterwards it is `run.output`."""
    Inside.output.mkdir(exist_ok=True)
    return Inside.output.absolute()


def log(step: int, **metrics: Any) -> None:
    """Adds numbers to the charts, `run.metrics` and MLflow. Only rank 0's are kept."""
    try:
        step = operator.index(step)
    except TypeError:
        step = -1
    if step < 0:
        raise InputError("nbfinetune.log: the step must be a whole number from 0, as in log(3, loss=1.5).")
    values = {name: _number(name, value) for name, value in metrics.items()}
    if Inside.step is None:
        Inside.start(step - 1, None)  # drops what an earlier attempt logged from here on
    Inside.step = step
    if Inside.log:
        Inside.log.write("metrics", step=step, **values)


def _number(name: str, value: Any) -> float:
    if not METRIC_NAME.fullmatch(name):
        raise InputError(
            f"nbfinetune.log: {name!r} cannot be a metric's name. Use letters, digits, spaces, `_`, `-`, "
            "`.` and `/`, and not `time`, `kind` or `attempt`."
        )
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"nbfinetune.log: {name} must be one number, and is a {type(value).__name__}.")
