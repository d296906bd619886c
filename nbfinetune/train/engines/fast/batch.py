"""A micro-batch: rows end to end, with no padding."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from nbfinetune.data.store.rows import IGNORED, Row, images_of
from nbfinetune.model.prefix_tree import PrefixTree
from nbfinetune.train.device import Device

QUERY_TILE, KEY_TILE = 128, 64
"""The tokens that one program of an attention kernel is responsible for."""
CHUNK = 64
"""The tokens by which the delta rule advances its state."""


def useful_length(row: Row) -> int:
    """Tokens from the last trained one on predict nothing, and so need no pass."""
    return int(np.flatnonzero(row["labels"] != IGNORED)[-1])


@dataclass(frozen=True)
class PackedBatch:
    lengths: list[int]
    whole_lengths: list[int]
    """With the tokens that need no pass."""
    ids: torch.Tensor
    positions: torch.Tensor
    predicting: torch.Tensor
    """The places whose next token is trained ..."""
    targets: torch.Tensor
    """... and those tokens."""
    query_tiles: torch.Tensor
    """(row's start, row's length, tile's offset in the row), those with the most keys to look at first.

    They are counted off from the row's end, so the one that is not full has the fewest keys. Its offset
    is negative.
    """
    key_tiles: torch.Tensor
    """From the row's start, those that the most queries look at first. Long programs must not start last."""
    spans: torch.Tensor
    """(row's start, row's length, the chunks of earlier rows), the longest row first."""
    images: list[str] = field(default_factory=list)
    tree: PrefixTree | None = None
    """If there is one, `ids`, `positions` and `predicting` are of its tokens, and not of the rows'."""

    @classmethod
    def of(cls, rows: list[Row], device: Device, as_tree: bool = False) -> Self:
        lengths = [useful_length(row) for row in rows]
        following = np.concatenate([row["labels"][1 : n + 1] for row, n in zip(rows, lengths, strict=True)])
        predicting = np.flatnonzero(following != IGNORED)
        spans = list(zip(np.cumsum([0, *lengths[:-1]]).tolist(), lengths, strict=True))
        queries = np.array([(at, n, end - QUERY_TILE) for at, n in spans for end in range(n, 0, -QUERY_TILE)])
        keys = np.array([(at, n, offset) for at, n in spans for offset in range(0, n, KEY_TILE)])
        chunks = np.cumsum([0, *(-(-n // CHUNK) for n in lengths[:-1])])
        parts = [
            np.concatenate([row["input_ids"][:n] for row, n in zip(rows, lengths, strict=True)]),
            np.concatenate([np.arange(n) for n in lengths]),
            predicting,
            following[predicting],
            queries[np.argsort(-queries[:, 2], kind="stable")].ravel(),
            keys[np.argsort(keys[:, 2] - keys[:, 1], kind="stable")].ravel(),
            np.column_stack([spans, chunks])[np.argsort(lengths)[::-1]].ravel(),
        ]
        tree = (
            PrefixTree.of(np.split(parts[0], np.cumsum(lengths[:-1], dtype=int)), device.torch_device)
            if as_tree
            else None
        )
        if tree:
            parts[2] = np.concatenate(tree.paths)[predicting]
        batch = cls(lengths, [len(row["input_ids"]) for row in rows], *device.upload(parts))  # type: ignore[arg-type]
        return (
            replace(batch, ids=tree.ids, positions=tree.positions, tree=tree)
            if tree
            else replace(batch, images=images_of(rows))
        )

    @classmethod
    def of_lengths(cls, lengths: Iterable[int], device: Device) -> Self:
        """For a trial in which the tokens do not matter. Each of them predicts one."""
        rows = [np.zeros(length + 1, dtype=np.int64) for length in lengths]
        return cls.of([{"input_ids": row, "labels": row} for row in rows], device)

    @torch.no_grad()
    def angles(
        self, rotary: Any, rope_switch: float, like: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The cosines and sines of the model's rotary embedding, in the dtype of `like`."""
        if max(self.whole_lengths) <= rope_switch:
            return rotary(like, self.positions[None])
        # Longrope chooses its factors by the longest row that it is given, so each row asks alone.
        rows = [rotary(like, torch.arange(n, device=like.device)[None]) for n in self.whole_lengths]
        cos, sin = (
            torch.cat([row[:, :n] for row, n in zip(angles, self.lengths, strict=True)], dim=1)
            for angles in zip(*rows, strict=True)
        )
        return cos, sin
