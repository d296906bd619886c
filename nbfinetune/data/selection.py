"""Chooses which examples are trained on and how often, and which are held out."""

import contextlib

import numpy as np

from nbfinetune.data.convert import RowCounts
from nbfinetune.data.read.sources import Reader
from nbfinetune.data.rows import Notes
from nbfinetune.data.store import holdout
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import Task

_ENOUGH_ROWS, _AUTO_SHARE, _MOST_AUTO_ROWS = 500, 0.05, 200
_RARE_LABEL = 20  # rows
_MANY_REPEATS = 10


def train_and_eval(
    all_counts: list[RowCounts], recipe: Recipe, task: Task, notes: Notes
) -> tuple[np.ndarray, np.ndarray]:
    """Which examples of the first counts are trained on, and which of the last are held out."""
    first = all_counts[0]
    held_out = _by_default(first, recipe) if recipe.data.eval == "auto" else _held_out(first, recipe, task)
    train = ~held_out
    if len(all_counts) > 1:
        held_out = _unseen(all_counts[1], first, notes)
    # Only now, so that a run with `exclude` holds out the same rows as the run that it is compared with.
    kept = [~np.repeat(np.asarray(counts.excluded, bool), counts.sizes) for counts in all_counts]
    if not (train := train & kept[0]).any():
        raise InputError("data.exclude leaves no row to train on. Name fewer rows.")
    if (held_out := held_out & kept[-1]).any() and recipe.data.eval == "auto":
        notes.say(
            f"Held out {held_out.sum() // task.rows_per_example:,} rows to evaluate on. To train on all "
            "rows, set `data.eval: 0`."
        )
    return train, held_out


def _by_default(counts: RowCounts, recipe: Recipe) -> np.ndarray:
    """Nobody has asked for it, so it never stops a run, and takes no row of a rare label."""
    chosen = np.zeros(len(counts.lengths), bool)
    if (rows := len(counts.sizes)) >= _ENOUGH_ROWS:
        count = min(round(_AUTO_SHARE * rows), _MOST_AUTO_ROWS)
        with contextlib.suppress(InputError):
            split = holdout.random_split(groups := counts.row_hashes.first_inputs(), count, recipe.train.seed)
            if len(labels := np.asarray(counts.labels)) == rows:
                split &= ~np.isin(groups, groups[np.bincount(labels)[labels] < _RARE_LABEL])
            chosen = np.repeat(split & (split.sum() <= count), counts.sizes)
    return chosen


def _held_out(counts: RowCounts, recipe: Recipe, task: Task) -> np.ndarray:
    """Which examples are for evaluation. Those of one row stay together, and so do rows with one input."""
    share, seed = recipe.data.eval, recipe.train.seed
    if not isinstance(share, int | float):
        return np.zeros(len(counts.lengths), bool)
    # A single document can only be split within itself.
    if task.imitates and not task.chats and len(counts.sizes) == 1:
        if len(counts.lengths) == 1:
            raise InputError(
                "data.eval: the data is one short document, so nothing can be held out. Remove the key, or "
                "make rows of a text file with `data.sample_by: paragraph` or `line`."
            )
        return holdout.random_split(np.arange(len(counts.lengths)), share, seed)
    return np.repeat(holdout.random_split(counts.row_hashes.first_inputs(), share, seed), counts.sizes)


def _unseen(given: RowCounts, training: RowCounts, notes: Notes) -> np.ndarray:
    """Which examples of a given eval set are kept."""
    seen = holdout.also_in_training(given.row_hashes, training.row_hashes)
    if seen.all():
        raise InputError(
            "data.eval: the input of every eval row is also in the training rows, so they would measure "
            "nothing. Give other rows, or a fraction such as `eval: 0.1`."
        )
    if count := int(seen.sum()):
        given.skipped += count
        notes.say(f"Left out {count:,} of the {len(seen):,} eval rows, as training has the same input.")
    return np.repeat(~seen, given.sizes)


def mixed(
    counts: RowCounts, train: np.ndarray, readers: list[Reader], task: Task, notes: Notes
) -> list[list[int]]:
    """Each source's rows, and how many an epoch draws. No row is left out, so the others repeat."""
    if not any(reader.source.weight for reader in readers):
        return []
    sizes = (
        np.array([part.sum() for part in np.split(train, counts.source_ends[:-1])]) // task.rows_per_example
    )
    if not sizes.all():
        raise InputError(
            f"{readers[sizes.argmin()].name} has no training row to fill its `weight`. Remove it."
        )
    weights = np.array([reader.source.weight or 1.0 for reader in readers])
    drawn = np.rint(weights * (sizes / weights).max()).astype(int)
    for reader, size, count in zip(readers, sizes, drawn, strict=True):
        notes.say(
            f"{reader.name} is {count / drawn.sum():.0%} of an epoch, which has its {size:,} rows "
            f"{'once' if count == size else f'{count / size:.3g} times'}.",
            warning=count > _MANY_REPEATS * size,
        )
    return np.column_stack([sizes, drawn]).tolist()
