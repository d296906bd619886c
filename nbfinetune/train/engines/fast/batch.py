"""A piece of an optimizer step: some of its rows, end to end, with no padding."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from nbfinetune.data.store.rows import IGNORED

QUERY_TILE, KEY_TILE = 128, 64
"""The tokens that one program of an attention kernel is responsible for."""


def useful_length(row: dict[str, Any]) -> int:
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

    @classmethod
    def of(cls, rows: list[dict[str, Any]], device: torch.device) -> Self:
        lengths = [useful_length(row) for row in rows]
        following = np.concatenate([row["labels"][1 : n + 1] for row, n in zip(rows, lengths, strict=True)])
        predicting = np.flatnonzero(following != IGNORED)
        spans = list(zip(np.cumsum([0, *lengths[:-1]]).tolist(), lengths, strict=True))
        queries = np.array([(at, n, end - QUERY_TILE) for at, n in spans for end in range(n, 0, -QUERY_TILE)])
        keys = np.array([(at, n, offset) for at, n in spans for offset in range(0, n, KEY_TILE)])
        parts = [
            np.concatenate([row["input_ids"][:n] for row, n in zip(rows, lengths, strict=True)]),
            np.concatenate([np.arange(n) for n in lengths]),
            predicting,
            following[predicting],
            queries[np.argsort(-queries[:, 2], kind="stable")].ravel(),
            keys[np.argsort(keys[:, 2] - keys[:, 1], kind="stable")].ravel(),
        ]
        return cls(lengths, [len(row["input_ids"]) for row in rows], *_upload(parts, device))


def _upload(parts: list[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """In one copy that the host does not wait for. Each part starts on 16 bytes, or Triton compiles again."""
    starts = np.cumsum([0, *(len(part) + len(part) % 2 for part in parts)]).tolist()
    staged = torch.empty(starts[-1], dtype=torch.int64, pin_memory=device.type == "cuda")
    for start, part in zip(starts, parts, strict=False):
        staged.numpy()[start : start + len(part)] = part
    uploaded = staged.to(device, non_blocking=True)
    return [uploaded[start : start + len(part)] for start, part in zip(starts, parts, strict=False)]
