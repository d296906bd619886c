"""Reads tokenised rows by their number."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nbfinetune.recipe.tasks import TASKS

IGNORED = -100
Row = dict[str, Any]
"""`input_ids`, and `labels` for its tokens, a `label` for the whole, or both."""
Example = dict[str, Any]
"""What a batch counts: a row, or a pair of rows under `chosen` and `rejected`."""


def rows_of(example: Example) -> list[Row]:
    return [example["chosen"], example["rejected"]] if "chosen" in example else [example]


def trained_tokens(row: Row) -> int:
    """Nothing predicts a row's first token."""
    return int((row["labels"][1:] != IGNORED).sum())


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
        return {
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
