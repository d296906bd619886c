"""A run's rows as a person knows them: where each came from, its text, and its loss at each step.

Each attempt's `rows.jsonl` has a line for each logged step, with an item in each list for each row of the
steps since the last: {step, steps, rows, losses, weights}. `rows` are places in `data/sources.arrow`.
"""

from typing import TYPE_CHECKING, Any

from nbfinetune.errors import InputError
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.step_files import all_lines, line_at

if TYPE_CHECKING:
    import pandas
    import pyarrow

SOURCE_COLUMNS = ("file", "line", "id", "prompt", "answer", "other")
"""`answer` is the trained text or the label. `other` is a pair's rejected answer, or KTO's label."""
_MOST_SHOWN, _CHARACTERS = 200, 600


def sources_of(folder: RunFolder) -> "pyarrow.Table":
    """The training rows, and then the held-out ones."""
    import pyarrow as pa

    if not folder.sources.is_file():
        raise InputError(
            f"The run {folder.name} has not kept its rows: it has not begun, it ran your own code, or an "
            "earlier version of nbfinetune started it. For GRPO, see its rollouts."
        )
    return pa.ipc.open_stream(pa.memory_map(str(folder.sources))).read_all()


def _short(value: Any) -> Any:
    if not isinstance(value, str) or len(value) <= _CHARACTERS:
        return value
    return f"{value[: _CHARACTERS // 2]} … {value[-_CHARACTERS // 2 :]}"


def rows_at(folder: RunFolder, step: int) -> dict[str, Any]:
    """For a view: the `count` of rows behind one point of the loss curve, and the worst `rows`."""
    line = line_at((attempt.row_losses for attempt in folder.attempts()), step)
    if not (line and folder.sources.is_file()):
        return {"count": 0, "rows": []}
    sources = sources_of(folder)
    every = zip(line["losses"], line["rows"], line["steps"], line["weights"], strict=True)
    worst = sorted(every, key=lambda one: (one[0] is not None, -(one[0] or 0)))[:_MOST_SHOWN]
    rows = [
        {"step": at, "loss": loss, "row": row, "weight": weight}
        | {name: _short(sources[name][row].as_py()) for name in SOURCE_COLUMNS}
        for loss, row, at, weight in worst
    ]
    return {"count": len(line["rows"]), "rows": rows}


def row_losses(folder: RunFolder) -> "pandas.DataFrame":
    """A row for each time that one was trained on: `step`, `loss`, `row` and `weight`."""
    import numpy as np
    import pandas

    lines = all_lines(attempt.row_losses for attempt in folder.attempts())
    names = {"step": "steps", "loss": "losses", "row": "rows", "weight": "weights"}
    return pandas.DataFrame(
        {
            name: np.array([item for line in lines for item in line[key]], float if name == "loss" else int)
            for name, key in names.items()
        }
    )
