"""The rows of one source, whatever holds them."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbfinetune.data.read import arrowfiles, locate, tables, textfiles
from nbfinetune.data.read.headers import Header
from nbfinetune.data.read.images import IMAGE_FILE, ImageFinder
from nbfinetune.data.read.totals import without_totals
from nbfinetune.data.rows import BadRow, LeftOut, Notes, Row
from nbfinetune.errors import InputError
from nbfinetune.recipe.data import FROZEN_PREFIX, Source
from nbfinetune.recipe.freeze import VARIABLE_SUFFIX, plain_value
from nbfinetune.recipe.pickles import unpack


class Reader:
    """Reads a single source of a frozen recipe, as often as it is asked to."""

    def __init__(self, source: Source, notes: Notes) -> None:
        self._given, self._images, self._notes = source, ImageFinder(source), notes
        self.source = source.model_copy(update={"columns": self._images.mapping})
        """Its `columns` are those of the rows as they are read, with no image."""
        self.is_text_among_chats = False
        """Set when the task is chosen."""
        self._file = Path()
        self._dataset = None
        self._pieces: list[tuple[str | None, str, list[Path]]] = []
        path = Path(source.source)
        if not path.is_absolute() or (source.config and path.is_dir()):
            self._dataset = locate.hub_dataset(source)
            self.files = [Path(file["filename"]) for file in self._dataset.cache_files]
            return
        if source.config or source.revision:
            raise InputError(f"`config` and `revision` are for hub datasets, and {path} is local.")
        for piece in (source.split or "").split("+"):
            name, bracket, rest = piece.strip().partition("[")
            files = locate.local_files(source.source, name or None, notes)
            self._pieces.append((name or None, bracket + rest, files))
        self.files = [file for _, _, files in self._pieces for file in files]

    @property
    def name(self) -> str:
        return _name(self.source.source)

    def identity(self) -> list[Any]:
        """With the content of `files`, all that decides which rows are read and what they are called."""
        settings = self._given.model_dump(include=Source.model_fields.keys() - {"source", "formatting_func"})
        return [settings, self.name, [_name(str(file)) for file in self.files]]

    def rows(self) -> Iterator[Row]:
        for row in self.rows_with_images():
            yield self._images.taken_from(row, self._file)
        self._images.check_column_was_there(self.name)

    def rows_with_images(self) -> Iterator[Row]:
        rows = itertools.islice(self._stored_rows(), self.source.limit)
        if self.source.formatting_func is None:
            return rows
        function = _load_function(self.source.formatting_func)
        return (_formatted(row, function) for row in rows)

    def _stored_rows(self) -> Iterator[Row]:
        if self._dataset is not None:
            batches = self._dataset.with_format("arrow").iter(1000)
            yield from arrowfiles.table_rows(
                batches, self._dataset.features.arrow_schema, f"{self.name}, row"
            )
        for split, cut, files in self._pieces:
            start, stop = _bounds(cut, sum(1 for _ in self._read(files, split))) if cut else (0, None)
            yield from itertools.islice(self._read(files, split), start, stop)

    def _read(self, files: list[Path], split: str | None) -> Iterator[Row]:
        for number, path in enumerate(files, 1):
            self._file = path
            if IMAGE_FILE.search(path.name):  # in a folder for each class
                yield Row(f"{self.name}, image", number, {"image": str(path), "label": path.parent.name})
                continue
            try:
                yield from self._read_file(path, split)
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None

    def _read_file(self, path: Path, split: str | None) -> Iterator[Row]:
        kind, name, source = locate.kind_of(path), _name(str(path)), self.source
        frozen = name != str(path)
        origin = f"{name}, {'row' if kind == 'arrow' or frozen else 'line'}"
        encoding = "utf-8" if frozen else source.encoding
        if kind == "text":
            return textfiles.read_text(path, origin, source.sample_by, encoding)
        if kind == "json":
            rows = textfiles.read_json(path, origin, encoding)
        elif kind == "csv":
            rows = tables.read_csv(path, origin, encoding, Header(source), self._notes)
        elif kind == "xlsx":
            sheet = split if str(path) == source.source else None
            rows = tables.read_xlsx(path, sheet, Header(source), self._notes)
        else:
            rows = arrowfiles.read_arrow(path, origin)
        return without_totals(rows)


def _name(source: str) -> str:
    """A frozen value's file means nothing to the user, and has another path in every run."""
    if not (frozen := re.match(rf".*{FROZEN_PREFIX}(\d+)", source, re.DOTALL)):
        return source
    variable = Path(frozen[0] + VARIABLE_SUFFIX)
    return f"${variable.read_text(encoding='utf-8')}" if variable.is_file() else f"notebook value {frozen[1]}"


def _bounds(cut: str, count: int) -> tuple[int, int]:
    from datasets import ReadInstruction

    try:
        (part,) = ReadInstruction.from_spec(f"train{cut}").to_absolute({"train": count})
    except (ValueError, AssertionError):
        raise InputError(f"data.split: {cut} is not a slice. Write train[:100] or train[10%:20%].") from None
    return part.from_, part.to


def _load_function(path: str) -> Callable[[Any], Any]:
    try:
        return unpack(Path(path).read_bytes())
    except Exception as error:
        raise InputError(
            f"data.formatting_func could not be loaded in the run ({type(error).__name__}: {error}). "
            "Define what it needs in the notebook, or in an installed package."
        ) from None


def _formatted(row: Row, function: Callable[[Any], Any]) -> Row:
    if isinstance(row.value, BadRow):
        return row
    try:
        result = function(row.value)
        if result is None:
            return row._replace(value=LeftOut("formatting_func left out {rows}."))
        value = {"text": result} if isinstance(result, str) else result
        return row._replace(value=json.loads(json.dumps(value, default=plain_value)))
    except Exception as error:
        return row._replace(value=BadRow(f"formatting_func raised {type(error).__name__}: {error}"))
