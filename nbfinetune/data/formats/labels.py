"""The labels of a classifier and of KTO: which values count, their order, and whether they can be learnt."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from nbfinetune.data.cells import ClassName, as_label
from nbfinetune.data.rows import BadRow, Notes, listed, rows_text
from nbfinetune.errors import InputError

RATINGS = ["undesirable", "desirable"]
"""KTO's labels, in the order of their stored numbers."""
# With the words that a spreadsheet writes for false and true in other languages.
_SPELLINGS = {
    "undesirable": "false f no n bad undesirable thumbs_down falsch faux falso onwaar",
    "desirable": "true t yes y good desirable thumbs_up wahr vrai verdadero verdadeiro vero waar",
}
_RATING_OF = {word: rating for rating, words in _SPELLINGS.items() for word in words.split()}
_UNEVEN = 3  # times as many rows in the largest class as in the smallest
_WHOLE = re.compile(r"([+-]?\d+)[.,]00?")  # pandas writes integers so when one is missing
_FRACTION = re.compile(r"[+-]?(\d*\.\d+(e[+-]?\d+)?|0?,\d+|\d+e-\d+|\d+([.,]\d+)? ?%)", re.I)
_LIST = re.compile(r"""[\[({]\s*([\d'"-].*|.*,.*)?[\])}]|\d+(\s*[,;|]\s*\d+)+""", re.S)
_UNLABELLED = ("-1", "-100", "nan", "null", "#n/a")
_IF_A_CLASS = "If it is a real class, list all the classes in `data.label_names`"


class Classes:
    """Gives each label its class. `given` is the recipe's `label_names`."""

    def __init__(self, given: list[str] | None) -> None:
        self._given = given
        self.numbers: dict[str, int] = {}
        """In the order met. They are renumbered once all are known."""
        self._checked: dict[str, str] = {}

    def name(self, label: str) -> str:
        if label not in self._checked:
            self._checked[label] = self._listed(label, self._given) if self._given else _class_name(label)
        return self._checked[label]

    def number(self, name: str) -> int:
        return self.numbers.setdefault(name, len(self.numbers))

    @staticmethod
    def _listed(label: str, given: list[str]) -> str:
        fitting = (
            [label] if label in given else [name for name in given if _canonical(name) == _canonical(label)]
        )
        if len(fitting) != 1:
            raise BadRow(f"the label {label[:40]!r} is not one of `data.label_names` ({listed(given)})")
        return str(fitting[0])

    def ordered(self) -> list[str]:
        """Whatever the rows' order: as listed, as the dataset has them, by value, or by name."""
        if self._given:
            return self._given if self.numbers else []
        _check_spellings(names := list(self.numbers))
        if all(isinstance(name, ClassName) for name in names):
            return [str(name) for name in sorted(names, key=lambda name: getattr(name, "number", 0))]
        if all(re.fullmatch(r"[+-]?\d{1,18}", name) for name in names):
            return sorted(names, key=lambda name: (int(name), name))
        return sorted(names)

    def check_counts(self, counts: dict[str, int], notes: Notes) -> None:
        """`counts` has the training rows of every label, also of those that only eval rows have."""
        present = {name: count for name, count in counts.items() if count}
        total = sum(present.values())
        if len(present) < 2:
            only = next(iter(present))
            raise InputError(f"Every training row has the label {only!r}. A classifier needs two.")
        if len(present) > max(50, 0.9 * total) and not self._given:
            raise InputError(
                f"There are {len(present):,} labels for {total:,} rows, too few of each to learn from. "
                "Name the right column in `data.columns`, or list the classes in `data.label_names`."
            )
        if unseen := [name for name in counts if name not in present]:
            notes.say(f"Labels with no training row: {listed(unseen)}.")
        most, least = max(present, key=counts.__getitem__), min(present, key=counts.__getitem__)
        if counts[most] >= _UNEVEN * counts[least]:
            notes.say(
                f"The labels are uneven: {most!r} has {rows_text(counts[most])} ({counts[most] / total:.0%}) "
                f"and {least!r} has {counts[least]:,}. Macro-F1 then tells more than accuracy."
            )


def rating(value: Any) -> str:
    """One of RATINGS."""
    label = as_label(value)
    if found := _RATING_OF.get(_canonical(label).replace(" ", "_")):
        return found
    with suppress(ValueError):
        if float(label) in (0, 1):
            return RATINGS[int(float(label))]
    raise BadRow(
        f"the label is {label[:40]!r}, and KTO needs true (a desirable answer) or false (an undesirable "
        "one). Write true or false, yes or no, or 1 or 0. A `formatting_func` can turn a score into that"
    )


def check_ratings(counts: list[int], weights: list[Any]) -> list[str]:
    """Both have an item for each of RATINGS. Returns a note if one kind of row outweighs the other."""
    undesirable, desirable = counts
    if not (undesirable and desirable):
        way = ", or fine-tune on these with `task: chat`" if desirable else ""
        raise InputError(
            f"Every training row has the label {'true' if desirable else 'false'}, and KTO needs both "
            f"desirable and undesirable answers. Add rows labelled {'false' if desirable else 'true'}{way}."
        )
    if not all(isinstance(weight, int | float) and weight > 0 for weight in weights):
        return []
    totals = [count * weight for count, weight in zip(counts, weights, strict=True)]
    if max(totals) < 2 * min(totals):
        return []
    light = totals.index(min(totals))
    return [
        f"The labels are uneven: {desirable:,} desirable and {undesirable:,} undesirable rows, with "
        f"weights of {weights[1]:g} and {weights[0]:g}. To give both kinds the same total weight, set "
        f"`train.{RATINGS[light]}_weight: {round(max(totals) / counts[light], 2):g}`."
    ]


def _class_name(label: str) -> str:
    if isinstance(label, ClassName):
        return label
    label = unicodedata.normalize("NFC", label)  # an accent can be stored in two ways that look the same
    if whole := _WHOLE.fullmatch(label):
        label = whole[1]
    if label.lower() in _UNLABELLED:
        raise BadRow(f"the label is {label}, which usually marks a row that has no label. {_IF_A_CLASS}")
    if _FRACTION.fullmatch(label):
        raise BadRow(f"the label {label} is not a class: labels are names or whole numbers. {_IF_A_CLASS}")
    if _LIST.fullmatch(label):
        raise BadRow(f"the label is a list, {label[:40]}, and a row can have only one label. {_IF_A_CLASS}")
    return label


def _canonical(label: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text.rstrip(".")


def _check_spellings(names: Iterable[str]) -> None:
    names = [name for name in names if not isinstance(name, ClassName)]
    spellings = Counter(map(_canonical, names))
    if alike := [name for name in names if spellings[_canonical(name)] > 1]:
        raise InputError(
            f"These labels differ only in spelling: {listed(map(repr, alike))}. List the classes in "
            "`data.label_names`: list one spelling to join them, or both to keep them apart."
        )
