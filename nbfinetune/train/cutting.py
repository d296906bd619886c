"""How a step's rows are dealt to the ranks, and cut into micro-batches."""

import heapq
from collections.abc import Sequence

import numpy as np

from nbfinetune.data.store.rows import in_tree_order


def balance(sizes: Sequence[int], groups: int) -> list[list[int]]:
    """Deals items, largest first, to the lightest group. Returns each group's positions in `sizes`."""
    dealt: list[list[int]] = [[] for _ in range(groups)]
    loads = [(0, group) for group in range(groups)]
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        load, group = loads[0]
        dealt[group].append(position)
        heapq.heapreplace(loads, (load + sizes[position], group))
    return dealt


def cut(lengths: Sequence[int], most_tokens: int) -> list[list[int]]:
    """The fewest micro-batches of about equal size. An example is never split, however long."""
    if not lengths:
        return []
    for count in range(min(-(-sum(lengths) // max(most_tokens, 1)), len(lengths)), len(lengths) + 1):
        parts = balance(lengths, count)
        if all(len(part) == 1 or sum(lengths[place] for place in part) <= most_tokens for part in parts):
            break
    return parts


def cut_padded(lengths: Sequence[int], most_tokens: int) -> list[list[int]]:
    """As `cut`, where each example counts as much as the longest of its micro-batch."""
    parts: list[list[int]] = []
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        if not parts or (len(parts[-1]) + 1) * lengths[parts[-1][0]] > most_tokens:
            parts.append([])
        parts[-1].append(place)
    return parts


def cut_sharing(
    rows: Sequence[np.ndarray], ranks: int, most_tokens: int
) -> list[list[tuple[list[int], int]]]:
    """For each rank, its micro-batches with their sizes. What rows share at their start counts once."""
    order, shared = in_tree_order(rows)
    own = [len(rows[place]) - common for place, common in zip(order, shared, strict=True)]
    every: list[list[tuple[list[int], int]]] = [[] for _ in range(ranks)]
    for place, new, middle in zip(order, own, np.cumsum(own) - np.divide(own, 2), strict=True):
        passes = every[min(int(middle * ranks / sum(own)), ranks - 1)]
        if passes and passes[-1][1] + new <= max(most_tokens, passes[-1][1]):
            passes[-1] = [*passes[-1][0], place], passes[-1][1] + new
        else:
            passes.append(([place], len(rows[place])))
    return every
