"""Reads Parquet and Arrow files, and undoes what storing rows in a table did to them."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from nbfinetune.data.cells import ClassName
from nbfinetune.data.rows import MAX_NESTING, TOO_DEEP, Row
from nbfinetune.errors import InputError

_BATCH = 256


def _restorer(kind: Any, origin: str, depth: int = 1) -> Callable[[Any], Any] | None:
    """A function that gives a value its first shape back, or None if it still has it."""
    if depth > MAX_NESTING:
        raise InputError(f"{origin} 1: {TOO_DEEP}.")
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads
    if pa.types.is_map(kind):
        return dict
    if pa.types.is_struct(kind):
        # A table gives every struct the keys of all, as nulls. They would become part of tool schemas.
        inner = {field.name: _restorer(field.type, origin, depth + 1) for field in kind}
        return lambda value: {
            key: restore(item) if (restore := inner[key]) else item
            for key, item in value.items()
            if item is not None
        }
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (each := _restorer(kind.value_type, origin, depth + 1)):
        return lambda value: [None if item is None else each(item) for item in value]
    return None


def _restorers(schema: Any, origin: str) -> dict[str, Callable[[Any], Any]]:
    found = {field.name: restore for field in schema if (restore := _restorer(field.type, origin))}
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    for column, feature in (features or {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = {n: ClassName(name, n) for n, name in enumerate(feature["names"])}.get
    return found


def table_rows(batches: Iterable[Any], schema: Any, origin: str) -> Iterator[Row]:
    restorers, number = _restorers(schema, origin), 0
    for batch in batches:
        for start in range(0, len(batch), _BATCH):
            for value in batch.slice(start, _BATCH).to_pylist():
                for column, restore in restorers.items():
                    if value[column] is not None:
                        value[column] = restore(value[column])
                number += 1
                yield Row(origin, number, value)


def read_arrow(path: Path, origin: str) -> Iterator[Row]:
    try:
        with pa.OSFile(str(path)) as file:
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1"):
                from pyarrow import parquet

                table = parquet.ParquetFile(file)
                yield from table_rows(table.iter_batches(_BATCH), table.schema_arrow, origin)
            elif magic == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
                yield from table_rows(batches, reader.schema, origin)
            else:
                stream = pa.ipc.open_stream(file)
                yield from table_rows(stream, stream.schema, origin)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet or Arrow file ({error}). Copy it again.") from None
