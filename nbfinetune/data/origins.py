"""Keeps each example's file, line and text, and finds the rows that `data.exclude` names."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from nbfinetune.data.rows import Notes, Row, listed, rows_text
from nbfinetune.data.store.files import batches, integers, taken, texts
from nbfinetune.errors import InputError
from nbfinetune.recipe.exclude import ROW_ID
from nbfinetune.runs.folder import UPLOADS
from nbfinetune.runs.rows import SOURCE_COLUMNS

_SCHEMA = pa.schema([(name, pa.int64() if name == "line" else pa.large_string()) for name in SOURCE_COLUMNS])
_BATCH_CHARACTERS = 4_000_000


def origins_of(staged: Path) -> Path:
    return staged.with_suffix(".origins")


def file_of(row: Row) -> str:
    """As the user knows it, also on an ssh host."""
    return row.origin.rpartition(", ")[0].rpartition(f"/{UPLOADS}")[2]


def content_hash(row: Row) -> str:
    """A notebook's images are in another folder in every run."""
    digest = xxhash.xxh3_64(repr(row.value).encode(errors="backslashreplace"))
    for image in row.images:
        digest.update(image if isinstance(image, bytes) else ascii(str(image).split("/")[-2:]).encode())
    return digest.hexdigest()[:12]


class Exclusions:
    """A row that is named with its hash is found wherever it is now, so the file may have been edited."""

    def __init__(self, names: list[str]) -> None:
        self._hashes: dict[str, str] = {}
        self._lines: dict[int, dict[str, str]] = {}
        for name in names:
            parts = ROW_ID.fullmatch(name)
            assert parts
            if parts["hash"]:
                self._hashes[parts["hash"]] = name
            else:
                self._lines.setdefault(int(parts["line"]), {})[name] = (parts["file"] or "").removeprefix(
                    "./"
                )
        self._found: dict[str, set[str]] = {}
        self._rows: set[str] = set()

    def has(self, row: Row) -> bool:
        file = file_of(row)
        names = [
            name
            for name, ending in self._lines.get(row.number, {}).items()
            if not ending or file == ending or file.endswith(f"/{ending.lstrip('/')}")
        ]
        if self._hashes and (name := self._hashes.get(content_hash(row))):
            names.append(name)
        for name in names:
            self._found.setdefault(name, set()).add(file)
            self._rows.add(row.place)
        return bool(names)

    def check(self, notes: Notes) -> None:
        """Once all rows have been read."""
        for name in (name for names in self._lines.values() for name in names):
            if not (files := sorted(self._found.get(name, ()))):
                raise InputError(
                    f"data.exclude: no row of the data starts at {name}. Check the file and line."
                )
            if len(files) > 1:
                raise InputError(
                    f"data.exclude: {name} could be in {listed(files, 3)}. Give more of the path."
                )
        if self._rows:
            notes.say(f"Left out {rows_text(len(self._rows))}, as `data.exclude` asks.")
        if gone := [name for name in self._hashes.values() if name not in self._found]:
            notes.say(
                f"Of the rows in `data.exclude`, {len(gone):,} have been changed or removed, and no "
                f"longer match. First: {gone[0]}.",
                warning=True,
            )


class OriginWriter:
    """Writes the examples of one staged file, in their order."""

    def __init__(self, staged: Path) -> None:
        self._writer = pa.ipc.new_stream(str(origins_of(staged)), _SCHEMA)
        self._waiting: list[tuple] = []
        self._size = 0

    def add(self, row: Row, prompt: str, answer: str, other: str) -> None:
        file = file_of(row)
        name = f"{file.rpartition('/')[2]}:{row.number}#{content_hash(row)}"
        self._waiting.append((file, row.number, name, prompt, answer, other))
        self._size += 200 + len(prompt) + len(answer) + len(other)
        if self._size > _BATCH_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            file, lines, *others = zip(*self._waiting, strict=True)
            self._writer.write_batch(
                pa.record_batch([texts(file), integers(lines), *map(texts, others)], schema=_SCHEMA)
            )
        self._waiting, self._size = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()


def write_sources(target: Path, parts: list[tuple[Path, np.ndarray]]) -> None:
    """From staged files, each with which of its examples to take."""
    with pa.ipc.new_stream(str(target), _SCHEMA) as writer:
        for staged, keep in parts:
            start = 0
            for batch in batches(origins_of(staged)):
                writer.write_batch(taken(batch, keep[start : (start := start + len(batch))]))
