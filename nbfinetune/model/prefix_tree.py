"""Rows that begin alike, as a tree in which each shared token stands once, and so is computed once.

The tokens are in depth-first order. A token sees itself and its ancestors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nbfinetune.data.store.rows import in_tree_order

_QUERIES_ON_A_CPU, _QUERIES_ON_A_GPU = 256, 1024  # in one block


class Block(NamedTuple):
    queries: slice
    keys: Tensor
    """The ancestors of the first query, and then the queries themselves."""
    seen: Tensor
    """As (queries, keys)."""


@dataclass(frozen=True)
class PrefixTree:
    ids: Tensor
    positions: Tensor
    paths: list[np.ndarray]
    """For each row, where its tokens are."""
    blocks: list[Block]

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], device: torch.device) -> Self:
        paths, ids, positions = [np.arange(0)] * len(rows), [], []
        path, count, ends = np.arange(0), 0, np.zeros(sum(map(len, rows)), np.int64)
        for place, shared in zip(*in_tree_order(rows), strict=True):
            ids.append(rows[place][shared:])
            positions.append(np.arange(shared, len(rows[place])))
            paths[place] = path = np.append(path[:shared], np.arange(count, count := count + len(ids[-1])))
            ends[path] = count  # where a token's descendants end

        def uploaded(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.int64)).to(device)

        blocks, size = [], _QUERIES_ON_A_CPU if device.type == "cpu" else _QUERIES_ON_A_GPU
        for start in range(0, count, size):
            queries = torch.arange(start, stop := min(start + size, count), device=device)[:, None]
            keys = uploaded(found := np.flatnonzero(ends[:stop] > start))
            blocks.append(
                Block(slice(start, stop), keys, (keys <= queries) & (queries < uploaded(ends[found])))
            )
        return cls(uploaded(np.concatenate(ids)), uploaded(np.concatenate(positions)), paths, blocks)
