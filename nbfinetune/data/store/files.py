"""The Arrow files that hold tokenised rows."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nbfinetune.data.formats.examples import Tokens
from nbfinetune.recipe.tasks import Task

_TOKENS = pa.list_(pa.int32())


def schema(task: Task, sees: bool = False) -> Any:
    """`labels` has the trained tokens, `label` a row's class or KTO's 1 or 0, and `images` their names."""
    labels = (
        [("facts", pa.large_string())] if task.on_policy else [] if task.classifies else [("labels", _TOKENS)]
    )
    label = [("label", pa.int64())] if task.classifies or task.rated else []
    images = [("images", pa.string())] if sees and task.chats else []
    return pa.schema([("input_ids", _TOKENS), *labels, *label, *images, ("length", pa.int32())])


def _column(values: Any, kind: Any) -> Any:
    # From the buffer: `pa.array` imports pandas to ask whether it was given a Series.
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _lists(rows: list[list[int]]) -> Any:
    values, offsets = array("i"), array("i", [0])
    for row in rows:
        values.fromlist(row)
        offsets.append(len(values))
    children = [_column(values, pa.int32())]
    return pa.Array.from_buffers(_TOKENS, len(rows), [None, pa.py_buffer(offsets)], children=children)


def integers(values: Any) -> Any:
    return _column(np.asarray(values, np.int64), pa.int64())


def texts(values: Iterable[str]) -> Any:
    encoded = [value.encode(errors="replace") for value in values]
    offsets = array("q", itertools.accumulate(map(len, encoded), initial=0))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def taken(batch: Any, keep: np.ndarray) -> Any:
    return batch.take(integers(np.flatnonzero(keep)))


def batch_of(rows: list[Tokens], label_numbers: list[int], layout: Any, **more: Any) -> Any:
    if "images" in layout.names:
        more["images"] = pa.array([" ".join(row.images) for row in rows], pa.string())
    columns = more | {
        "input_ids": _lists([row.ids for row in rows]),
        "labels": _lists([row.labels or [] for row in rows]),
        "label": _column(array("q", label_numbers), pa.int64()),
        "length": _column(array("i", [len(row.ids) for row in rows]), pa.int32()),
    }
    return pa.RecordBatch.from_arrays([columns[name] for name in layout.names], schema=layout)


def batch_of_prompts(prompts: list[tuple[Tokens, str]], layout: Any) -> Any:
    rows, facts = zip(*prompts, strict=True)
    return batch_of(list(rows), [], layout, facts=pa.array(facts, pa.large_string()))


def batches(path: Path) -> Iterator[Any]:
    # Not a memory map, whose pages would count as this process's memory.
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def copy_rows(source: Path, target: Path, keep: np.ndarray, labels: np.ndarray | None) -> None:
    """Copies the rows where `keep` is true. `labels`, one for each row of the source, replace the stored."""
    with pa.ipc.new_stream(str(target), next(batches(source)).schema) as writer:
        start = 0
        for batch in batches(source):
            part = slice(start, start := start + len(batch))
            if labels is not None:
                column = integers(labels[part])
                batch = batch.set_column(batch.schema.get_field_index("label"), "label", column)
            if keep[part].any():
                writer.write_batch(taken(batch, keep[part]))
