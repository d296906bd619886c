"""The Arrow files that hold tokenised rows."""

from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nbfinetune.data.formats.examples import Tokens

_TOKENS = pa.list_(pa.int32())


def schema(classify: bool) -> Any:
    answer = ("label", pa.int64()) if classify else ("labels", _TOKENS)
    return pa.schema([("input_ids", _TOKENS), answer, ("length", pa.int32())])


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


def batch_of(rows: list[Tokens], label_numbers: list[int] | None) -> Any:
    if label_numbers is None:
        answers = _lists([row.labels or [] for row in rows])
    else:
        answers = _column(array("q", label_numbers), pa.int64())
    lengths = _column(array("i", [len(row.ids) for row in rows]), pa.int32())
    columns = [_lists([row.ids for row in rows]), answers, lengths]
    return pa.RecordBatch.from_arrays(columns, schema=schema(label_numbers is not None))


def batches(path: Path) -> Iterator[Any]:
    # Not a memory map, whose pages would count as this process's memory.
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def copy_rows(source: Path, target: Path, keep: np.ndarray, labels: np.ndarray | None) -> None:
    """Copies the rows where `keep` is true. `labels`, one for each row of the source, replace the stored."""
    with pa.ipc.new_stream(str(target), schema(labels is not None)) as writer:
        start = 0
        for batch in batches(source):
            part = slice(start, start := start + len(batch))
            if labels is not None:
                batch = batch.set_column(1, "label", _column(labels[part].astype(np.int64), pa.int64()))
            if len(places := np.flatnonzero(keep[part]).astype(np.int64)):
                writer.write_batch(batch.take(_column(places, pa.int64())))
