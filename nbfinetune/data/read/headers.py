"""Finds a table's header among its first rows, or finds that it has none."""

import re
from collections import Counter

from nbfinetune.data.cells import number
from nbfinetune.data.formats.layouts import reads_as_header
from nbfinetune.errors import InputError
from nbfinetune.recipe.data import Source, normalized

Cells = tuple[int, list[str]]
"""A row's first line, and its cells."""
SAMPLE = 50  # the header is among this many rows
_SENTENCE = re.compile(r".+ .+ .+[.!]|.+[。！]", re.S)


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class Header:
    def __init__(self, source: Source) -> None:
        self._mapping, self._given = source.columns, source.column_names

    def find(self, sample: list[Cells]) -> tuple[tuple[bool, int], int]:
        """How convincing the header is, and its index. Titles and notes above it fill fewer cells."""
        if not sample:
            return (False, 0), 0
        if self._given:
            fitting = sum(len(cells) == len(self._given) for _, cells in sample)
            return (fitting > len(sample) / 2, fitting), 0
        widths = Counter(filled(cells) for _, cells in sample)
        usual = max(widths, key=lambda width: (widths[width], width))
        if known := [
            n
            for n, (_, cells) in enumerate(sample)
            if reads_as_header(cells, self._mapping) and not _is_data(sample, n, usual)
        ]:
            # Of two that would do, the first as wide as the table: the other is a title or a row of data.
            index = next((i for i in known if filled(sample[i][1]) >= usual), known[0])
            return (True, filled(sample[index][1])), index
        least = max(min(usual, 2), usual - 1)
        index = next(i for i, (_, cells) in enumerate(sample) if filled(cells) >= least)
        return (False, widths[usual] if usual > 1 else 0), index

    def names(self, sample: list[Cells], origin: str) -> tuple[list[str], int]:
        """The columns' names, and the index of the first row of data."""
        index = self.find(sample)[1]
        line, cells = sample[index]
        names, start = [cell.strip() for cell in cells], index + 1
        if self._given:
            has_one = list(map(normalized, names)) == list(map(normalized, self._given)) or reads_as_header(
                cells, {}
            )
            names, start = self._given, int(has_one)
        elif not reads_as_header(cells, {}) and (cell := self._like_data(names, sample[start:])):
            raise InputError(
                f"{origin} {line}: the header seems to be missing, as {cell[:60]!r} looks like data. Add a "
                "header row, or name every column under `data:`, such as `column_names: [text, label]`."
            )
        if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise InputError(f"{origin} {line}: two columns are named {twice[0]!r}. Rename one.")
        return names, start

    def _like_data(self, names: list[str], below: list[Cells]) -> str | None:
        """A cell of the supposed header that is like the cells under it."""
        named = [name for name in names if name]
        if named == list(map(str, range(len(named)))):  # how pandas names columns that have no names
            return None
        rows = [row for _, cells in below if (row := [cell.strip() for cell in cells]) != names]
        used = [name for name in named if any(name in text for text in self._mapping.values())] or named
        for place, name in enumerate(names):
            if name not in used:
                continue
            column = [row[place] for row in rows if place < len(row)]
            values = [value for value in map(number, column) if value is not None]
            if (
                (own := number(name)) is not None
                and values
                and (own < 10 or min(values) <= own <= max(values))
            ):
                return name
            if name in column or (_SENTENCE.fullmatch(name) and any(map(_SENTENCE.fullmatch, column))):
                return name
        return None


def _is_data(sample: list[Cells], index: int, usual: int) -> bool:
    """A category called `text` also reads as a header. But it comes after a full row, and again."""
    cells = sample[index][1]
    others = [other for _, other in sample if other != cells]
    again = any(a == b and a.strip() for other in others for a, b in zip(cells, other, strict=False))
    return again and any(filled(above) >= max(usual, 2) for _, above in sample[:index])
