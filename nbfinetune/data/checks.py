"""Warnings that need all the rows: duplicates, overlap with the eval rows, and labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from nbfinetune.data.arrowfiles import ClassName
from nbfinetune.data.rows import Notes, rows_text
from nbfinetune.errors import InputError

_UNEVEN = 3  # times as many rows in the largest class as in the smallest


def note_duplicates(hashes: np.ndarray, notes: Notes) -> None:
    if repeats := len(hashes) - len(np.unique(hashes)):
        notes.say(f"Duplicates of an earlier row: {rows_text(repeats)}. They are kept, and so weigh more.")


def note_overlap(train: np.ndarray, held_out: np.ndarray, notes: Notes) -> None:
    if shared := int(np.isin(held_out, train).sum()):
        notes.say(
            f"Train and eval overlap: the input of {shared:,} of the {len(held_out):,} eval rows is also "
            "in the training rows, so the eval scores will look better than they are."
        )


def ordered_labels(names: Iterable[str]) -> list[str]:
    """In an order that does not depend on the rows': the dataset's own, by value, or by the alphabet."""
    names = list(names)
    if all(isinstance(name, ClassName) for name in names):
        return [str(name) for name in sorted(names, key=lambda name: getattr(name, "number", 0))]
    if all(re.fullmatch(r"[+-]?\d{1,18}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def _respelt(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".0").rstrip(".")


def check_labels(counts: dict[str, int], notes: Notes) -> None:
    """`counts` has the training rows of every label, also of those that only eval rows have."""
    present = {name: count for name, count in counts.items() if count}
    if len(present) < 2:
        raise InputError(f"Every training row has the label {next(iter(present))!r}. A classifier needs two.")
    if unseen := [name for name in counts if name not in present]:
        notes.say(f"No training row has these labels of the eval rows: {', '.join(unseen[:10])}.")
    total, most, least = (
        sum(present.values()),
        max(present, key=counts.__getitem__),
        min(present, key=counts.__getitem__),
    )
    if len(present) > max(20, total / 2):
        notes.say(f"There are {len(present):,} labels for {total:,} rows. Is the label column the right one?")
    elif counts[most] >= _UNEVEN * counts[least]:
        notes.say(
            f"The labels are uneven: {most!r} has {rows_text(counts[most])} ({counts[most] / total:.0%}) and "
            f"{least!r} has {counts[least]:,}. Judge the model by macro-F1, not by accuracy."
        )
    spellings = Counter(map(_respelt, counts))
    if alike := [name for name in counts if spellings[_respelt(name)] > 1]:
        notes.say(f"These labels differ only in spelling, and count as separate: {', '.join(alike[:10])}.")
