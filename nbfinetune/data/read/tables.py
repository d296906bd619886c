"""Reads CSV, TSV and xlsx as people save them. Every cell stays the text that it was."""

import csv
import datetime
import io
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nbfinetune.data.read.decoding import bounded_lines, open_bytes, open_text, rewound
from nbfinetune.data.read.headers import SAMPLE, Cells, Header, filled
from nbfinetune.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Notes, Row
from nbfinetune.errors import InputError


def _rows(table: Iterator[Cells], origin: str, header: Header, notes: Notes) -> Iterator[Row]:
    sample = list(itertools.islice(table, SAMPLE))
    if not sample:
        return
    names, start = header.names(sample, origin)
    if start > 1:
        notes.say(f"{origin} {sample[start - 1][0]} is the header. What stands above it is left out.")
    width = max(place for place, name in enumerate(names, 1) if name)
    repeated = sample[start - 1][1] if start else None  # in files that were joined
    for line, cells in itertools.chain(sample[start:], table):
        if cells == repeated:
            continue
        if filled(cells[len(names) :]):
            cause = f"it has {len(cells)} cells, and the table {width} columns"
            yield Row(origin, line, BadRow(f"{cause}. Quote any cell that holds a separator"))
        else:
            yield Row(origin, line, {n: c for n, c in itertools.zip_longest(names, cells) if n})


def _with_stray_quotes(line: str, dialect: dict[str, Any]) -> list[str] | None:
    """A quote that touches no separator cannot end a cell, so someone forgot to double it."""
    edge = re.escape(dialect["delimiter"] + '"\n')
    try:
        return next(csv.reader([re.sub(f'(?<=[^{edge}])"(?=[^{edge}])', '""', line)], strict=True, **dialect))
    except csv.Error:
        return None


def _parse(lines: Iterable[str], origin: str, notes: Notes | None, **dialect: Any) -> Iterator[Cells]:
    """With no `notes` to tell it in, nothing is mended."""
    latest = [""]

    def remembered() -> Iterator[str]:
        for latest[0] in lines:
            yield latest[0]

    reader = csv.reader(remembered(), strict=True, **dialect)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            mended = _with_stray_quotes(latest[0], dialect) if reader.line_num == line else None
            if not (notes and mended):
                cause = 'a quoted cell does not end as it should. Inside quotes, write a quote as ""'
                raise InputError(
                    f"{origin} {line}: {TOO_LONG if 'limit' in str(error) else cause}."
                ) from None
            notes.say(f"{origin} {line}: a quote inside a quoted cell is not doubled, and was kept as text.")
            cells = mended
        if filled(cells):
            yield line, cells


def _dialect(head: list[str], separators: str, header: Header) -> dict[str, Any]:
    best, dialect = (False, -1), {}
    for separator in separators:
        rows = enumerate(csv.reader(head, delimiter=separator))
        sample = list(itertools.islice((row for row in rows if filled(row[1])), SAMPLE))
        score, index = header.find(sample)
        if score > best:
            first = sample[index][1] if sample else []
            spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
            best, dialect = score, {"delimiter": separator, "skipinitialspace": spaced}
    return dialect


def read_csv(path: Path, origin: str, encoding: str, header: Header, notes: Notes) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, encoding) as file:
        head = file.read(1 << 20).splitlines(keepends=True)
        dialect = _dialect(head, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|", header)
        if dialect["delimiter"] == "\t":
            # Tab-separated files come both with quoting and without, where a quote is just a character.
            rewound(file)
            try:
                for _ in _parse(bounded_lines(file, origin), origin, None, **dialect):
                    pass
            except InputError:
                dialect["quoting"] = csv.QUOTE_NONE
                notes.say(f"{path} does not quote its cells as CSV does, so its quotes are kept as text.")
        rewound(file)
        yield from _rows(_parse(bounded_lines(file, origin), origin, notes, **dialect), origin, header, notes)


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it, as far as leading zeros, decimals and per cent go."""
    value = cell.value
    if value is None or isinstance(value, str):
        # A carriage return is stored escaped.
        return (value or "").replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if digits := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        whole, decimals, percent = len(digits[1]), len(digits[2] or ""), digits[3]
        width = whole + decimals + bool(decimals)
        return f"{value * 100 if percent else value:0{width}.{decimals}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _sheet_cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        if filled(cells := [_shown(cell) for cell in row]):
            yield number, cells


def read_xlsx(path: Path, name: str | None, header: Header, notes: Notes) -> Iterator[Row]:
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"Reading {path} needs `pip install openpyxl`. Or save it as CSV.") from None
    try:
        with open_bytes(path) as file:
            book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{path} is not an xlsx workbook ({error}). Save it as xlsx or CSV.") from None
    samples = {sheet.title: list(itertools.islice(_sheet_cells(sheet), SAMPLE)) for sheet in book.worksheets}
    titles = [title for title, sample in samples.items() if sample]
    named = [title for title in titles if title.casefold() == (name or "train").casefold()]
    known = [title for title in titles if header.find(samples[title])[0][0]]
    chosen = named or (known or titles if name in (None, "train") else [])
    if titles and len(chosen) != 1:
        raise InputError(f"{path} has the sheets {', '.join(titles)}. Choose one with `split:`.")
    for title in chosen:
        if len(titles) > 1 and not name:
            notes.say(f"Of the sheets in {path}, only {title!r} is read. Choose another with `split:`.")
        yield from _rows(_sheet_cells(book[title]), f"{path}, sheet {title}, row", header, notes)
