"""The Arrow files that hold tokenised rows."""

from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nbfinetune.data.formats.examples import Tokens
from nbfinetune.recipe.tasks import Task

_TOKENS = pa.list_(pa.int32())


def schema(task: Task) -> Any:
    """`labels` has the trained tokens, and `label` a row's class or KTO's 1 or 0."""
    if task.on_policy:
        return pa.schema([("input_ids", _TOKENS), ("facts", pa.large_string()), ("length", pa.int32())])
    labels = [] if task.classifies else [("labels", _TOKENS)]
    label = [("label", pa.int64())] if task.classifies or task.rated else []
    return pa.schema([("input_ids", _TOKENS), *labels, *label, ("length", pa.int32())])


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


def batch_of(rows: list[Tokens], label_numbers: list[int], layout: Any) -> Any:
    columns = {
        "input_ids": _lists([row.ids for row in rows]),
        "labels": _lists([row.labels or [] for row in rows]),
        "label": _column(array("q", label_numbers), pa.int64()),
        "length": _column(array("i", [len(row.ids) for row in rows]), pa.int32()),
    }
    return pa.RecordBatch.from_arrays([columns[name] for name in layout.names], schema=layout)


def batch_of_prompts(prompts: list[tuple[list[int], str]], layout: Any) -> Any:
    ids, facts = zip(*prompts, strict=True)
    lengths = _column(array("i", map(len, ids)), pa.int32())
    return pa.RecordBatch.from_arrays(
        [_lists(list(ids)), pa.array(facts, pa.large_string()), lengths], schema=layout
    )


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
                column = _column(labels[part].astype(np.int64), pa.int64())
                batch = batch.set_column(batch.schema.get_field_index("label"), "label", column)
            if len(places := np.flatnonzero(keep[part]).astype(np.int64)):
                writer.write_batch(batch.take(_column(places, pa.int64())))
