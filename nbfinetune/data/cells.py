"""What a cell can hold, and how a text, a number, a label or a nested value is taken out of it."""

import ast
import datetime
import decimal
import json
import math
import re
from typing import Any, Self

from nbfinetune.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadRow, too_deep
from nbfinetune.recipe.freeze import OPAQUE

_NUMBER = re.compile(r"[$€£]?\s*([+-]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\s*[$€£%]?")


class ClassName(str):
    """The name of a `datasets.ClassLabel` value, with its number, which the model keeps."""

    number: int

    def __new__(cls, name: str, number: int) -> Self:
        self = super().__new__(cls, name)
        self.number = number
        return self


class WrittenNumber(float):
    """A JSON number that remembers its spelling: as an answer, 1.10 is not 1.1."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


# Not strict: a tab or line break typed into a string has only one meaning.
JSON_DECODER = json.JSONDecoder(parse_float=WrittenNumber, strict=False)


def checked_depth(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING and too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def parse_json(text: str) -> Any:
    try:
        return checked_depth(JSON_DECODER.decode(text), text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise BadRow(f"not valid JSON ({cause} at column {error.pos + 1})") from None
    except ValueError:
        raise BadRow("a number in it has too many digits. Write it as text") from None


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return is_missing(value) or (value.strip() if isinstance(value, str) else value) in ("", "[]", [], {})


def number(cell: Any) -> float | None:
    if isinstance(cell, str):
        found = len(cell) < 40 and _NUMBER.fullmatch(cell.strip())
        return float(found[1].replace(",", "")) if found else None
    return float(cell) if isinstance(cell, int | float) and abs(cell) < 1e300 else None


def describe(value: Any) -> str:
    if isinstance(value, dict) and OPAQUE in value:
        return f"a {value[OPAQUE]} object"
    if isinstance(value, bytes) or (isinstance(value, dict) and value.keys() & {"bytes", "sampling_rate"}):
        return "binary data, such as an image or audio"
    kinds = {dict: "an object", list: "a list", str: "text", type(None): "null"}
    return kinds.get(type(value), "a number")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG)
        return value
    if is_missing(value):
        raise BadRow(f"the {what} is missing. Fill it in, or remove the row")
    if isinstance(value, WrittenNumber):
        return value.spelling
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise BadRow(f"the {what} must be text, not {describe(value)}. A `formatting_func` can make it text")


def as_lines(value: Any, what: str) -> str:
    """Like `as_text`, but a list gives one line for each item."""
    if isinstance(value, list):
        value = "\n".join(as_text(item, f"item in {what}") for item in value)
    return as_text(value, what)


def as_label(value: Any) -> str:
    if isinstance(value, list):
        raise BadRow("the label is a list. A row can have only one label")
    text = as_text(value, "label")
    if not text.strip():
        raise BadRow("the label is empty. Fill it in, or remove the row")
    return text if text == text.strip() else text.strip()


def nested(value: Any, what: str) -> Any:
    """A list or object, which a table holds as JSON text, or as Python's when pandas wrote it."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BadRow as problem:
        if str(problem) == TOO_DEEP:
            raise
        try:
            literal = ast.literal_eval(value) if value[0] in "[{" and len(value) < 1_000_000 else None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = None
        if isinstance(literal, list | dict) and not too_deep(literal):
            return literal
        raise BadRow(f"the {what}: {problem}") from None
