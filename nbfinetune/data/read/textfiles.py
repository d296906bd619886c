"""Reads JSON, JSON Lines and plain text, a row at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nbfinetune.data.cells import JSON_DECODER, checked_depth, parse_json
from nbfinetune.data.read.decoding import bounded_lines, open_text, rewound
from nbfinetune.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadRow, LeftOut, Row
from nbfinetune.errors import InputError

NO_TEXT = LeftOut("Left out {rows} with no text.")
_CHUNK = 1 << 20
_GAP = re.compile(r"[\s,\ufeff]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "instances", "train")


def read_json(path: Path, origin: str, encoding: str) -> Iterator[Row]:
    """JSON and JSON Lines are told apart by their content, as their names are often mixed up."""
    with open_text(path, encoding) as file:
        head = file.read(_CHUNK).lstrip()
        rewound(file)
        first, _, rest = head.partition("\n")
        if _one_row_a_line(first.strip(), rest.lstrip(), path):
            yield from _json_lines(file, origin)
            return
        values = _json_values(file, origin, in_array=head.startswith("["))
        start = list(itertools.islice(values, 2))
        if len(start) == 1 and head.startswith("{") and (inner := _unwrap(start[0].value)):
            yield from (Row(f"{path}, row", number, value) for number, value in enumerate(inner, 1))
        else:
            yield from itertools.chain(start, values)


def _one_row_a_line(first: str, rest: str, path: Path) -> bool:
    named_so = ".jsonl" in path.name.lower() or ".ndjson" in path.name.lower()
    if first.startswith("["):
        return first.endswith("]") and (rest.startswith("[") or (named_so and '"role"' in first[:20]))
    return named_so and first != "{" if not rest.startswith("{") else not first.endswith(",")


def _json_lines(file: IO[str], origin: str) -> Iterator[Row]:
    for number, line in enumerate(bounded_lines(file, origin), 1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep the BOM of each
            try:
                value = parse_json(line)
                yield Row(origin, number, BadRow("the row is null") if value is None else value)
            except BadRow as problem:
                yield Row(origin, number, problem)


def _json_values(file: IO[str], origin: str, in_array: bool) -> Iterator[Row]:
    """Hands the standard decoder one item at a time: memory stays small, and each item has its line."""
    text, at, line = file.read(_CHUNK), 0, 1
    if in_array:
        at = text.index("[") + 1
        line += text.count("\n", 0, at)
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if in_array and text.startswith("]", at):
            in_array, at = False, at + 1
            continue
        try:
            value, end = JSON_DECODER.raw_decode(text, at)
            if end - at > MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LONG)
            checked_depth(value, text[at:end])
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if cut_short and len(text) - at > MAX_ROW_CHARACTERS:
                raise InputError(f"{origin} {line}: {TOO_LONG}, or save one row a line.") from None
            if cut_short and (more := file.read(max(_CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            cause = "the file ends too early" if error.pos >= len(text) else error.msg.removesuffix(" at")
            line += text.count("\n", at, error.pos)
            raise InputError(f"{origin} {line}: not valid JSON ({cause}). Mend the file there.") from None
        except (RecursionError, BadRow, ValueError) as error:
            raise InputError(
                f"{origin} {line}: {TOO_DEEP if isinstance(error, RecursionError) else error}."
            ) from None
        yield Row(origin, line, BadRow("the row is null") if value is None else value)
        line, at = line + text.count("\n", at, end), end


def _unwrap(document: dict[str, Any]) -> list[Any]:
    """The rows of a file that is one object: {"data": [...]}, or a table by columns as pandas saves it."""
    lists = [value for key, value in document.items() if key.lower() in _WRAPPERS and isinstance(value, list)]
    if len(lists) == 1 and "test" not in document and all(isinstance(row, dict) for row in lists[0]):
        return lists[0]
    columns = list(document.values())
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        keys = [key for key in columns[0] if key.isdigit()]
        return [{name: column[key] for name, column in document.items()} for key in keys]
    even = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if even and any(isinstance(column[0], str) for column in columns if column):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return []


def read_text(path: Path, origin: str, sample_by: str, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        lines = enumerate(bounded_lines(file, origin), 1)
        if sample_by == "line":
            for number, line in lines:
                yield Row(origin, number, {"text": line.removesuffix("\n")} if line.strip() else NO_TEXT)
            return
        for blank, group in itertools.groupby(lines, lambda n: sample_by == "paragraph" and n[1].isspace()):
            parts, size, first = [], 0, 0
            for number, line in group:
                parts.append(line)
                first, size = first or number, size + len(line)
                if size > MAX_ROW_CHARACTERS:
                    finer = "line" if sample_by == "paragraph" else "paragraph"
                    raise InputError(f"{origin} {first}: {TOO_LONG}, or set `data.sample_by: {finer}`.")
            if not blank:
                yield Row(origin, first, {"text": "".join(parts).removesuffix("\n")})
