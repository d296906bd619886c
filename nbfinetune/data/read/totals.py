"""Tells a spreadsheet's Total rows from its data."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from nbfinetune.data.cells import number
from nbfinetune.data.rows import BadRow, LeftOut, Row

_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|zwischensumme|gesamt(summe)?"
    r"|итого|[合总總小][计計])( général| general)?\s*:?",
    re.I,
)
_FIGURE = re.compile(r"[\W\d]+|=.*")  # a number in any spelling, a dash or a formula
_SHORT = 40
_LEFT_OUT = LeftOut("Left out {rows} with a table's totals.")


def _figures(cells: dict[str, Any]) -> dict[str, Any] | None:
    """The other cells of a row that has only a word such as Total, and numbers."""
    figures, named = {}, False
    for name, cell in cells.items():
        if isinstance(cell, str):
            if len(cell) >= _SHORT:
                return None
            if _TOTAL.fullmatch(cell := cell.strip()) and not named:
                named = True
                continue
            if cell and not _FIGURE.fullmatch(cell):
                return None
        elif isinstance(cell, list | dict):
            return None
        if cell not in (None, ""):
            figures[name] = cell
    return figures if named and len(cells) > 1 else None


def without_totals(rows: Iterator[Row]) -> Iterator[Row]:
    """Anywhere in a table, the figures must add up. Other figures under the last row are put to the user."""
    # For each column, its sum and its number of rows: since the last total, and since the start.
    sums: list[defaultdict[str, float]] = [defaultdict(float), defaultdict(float)]
    counts = [0, 0]
    held: Row | None = None
    for row in rows:
        if held:
            yield held
            held = None
        cells = row.value if isinstance(row.value, dict) else {}
        if (figures := _figures(cells)) is not None and counts[1]:
            values = {name: value for name, cell in figures.items() if (value := number(cell))}
            if not figures or any(
                count > 1 and math.isclose(value, total[name], abs_tol=0.011)
                for total, count in zip(sums, counts, strict=True)
                for name, value in values.items()
            ):
                sums[0].clear()
                counts[0] = 0
                yield row._replace(value=_LEFT_OUT)
                continue
            held = row
        counts = [count + 1 for count in counts]
        for name, cell in cells.items():
            if value := number(cell):
                for total in sums:
                    total[name] += value
        if not held:
            yield row
    if held:
        cause = "it looks like the table's total. Remove it, or if it is an example, move it up"
        yield held._replace(value=BadRow(cause))
