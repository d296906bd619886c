"""Reads tokenised rows by their number."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from nbfinetune.recipe.tasks import TASKS

IGNORED = -100
Row = dict[str, Any]
"""`input_ids`, and `labels` for its tokens, a `label` for the whole, or both. It may have `images`."""
Example = dict[str, Any]
"""What a batch counts: a row, or a pair of rows under `chosen` and `rejected`."""


class PromptFacts(TypedDict):
    """What a row of a GRPO run stores as JSON, under `facts`, beside the prompt's `input_ids`."""

    messages: list[dict[str, Any]]
    as_text: bool
    """Whether the row is one for which TRL gives reward functions texts, and not messages."""
    around_observation: list[str]
    """With an environment: the prompt as the template writes it, before and after the text that it adds."""
    columns: dict[str, Any]


def rows_of(example: Example) -> list[Row]:
    return [example["chosen"], example["rejected"]] if "chosen" in example else [example]


def images_of(examples: Iterable[Example]) -> list[str]:
    return [name for example in examples for row in rows_of(example) for name in row.get("images", ())]


def trained_tokens(row: Row) -> int:
    """Nothing predicts a row's first token."""
    return int((row["labels"][1:] != IGNORED).sum())


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def in_tree_order(rows: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """The rows' places when sorted, and how many tokens each then shares with the one before it."""
    order = sorted(range(len(rows)), key=lambda place: rows[place].astype(">u4").tobytes())
    shared = [_common_length(rows[a], rows[b]) for a, b in itertools.pairwise(order)]
    return order, [0, *shared][: len(order)]


class Rows:
    """Prepared rows, mapped from disk and so shared by the ranks of a machine."""

    def __init__(self, path: Path) -> None:
        self._batches = [batch for batch in pa.ipc.open_stream(pa.memory_map(str(path))) if len(batch)]
        self._starts = np.cumsum([0, *map(len, self._batches)])
        self.lengths = np.concatenate([batch["length"].to_numpy() for batch in self._batches])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        which = int(np.searchsorted(self._starts, index, side="right")) - 1
        batch, offset = self._batches[which], int(index - self._starts[which])
        cells = {name: batch[name][offset] for name in batch.schema.names if name != "length"}
        names = cells.pop("images").as_py().split() if "images" in cells else []
        return ({"images": names} if names else {}) | {
            name: cell.values.to_numpy() if isinstance(cell, pa.ListScalar) else cell.as_py()
            for name, cell in cells.items()
        }


class Pairs(Rows):
    """Preferences. Each is stored as two rows, the chosen and then the rejected."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.lengths = self.lengths.reshape(-1, 2).sum(axis=1)

    def __getitem__(self, index: int) -> Example:
        return {"chosen": super().__getitem__(2 * index), "rejected": super().__getitem__(2 * index + 1)}


def open_rows(path: Path, task: str) -> Rows:
    return Pairs(path) if TASKS[task].paired else Rows(path)
