"""Which rows make up each optimizer step.

That depends on the seed and the global batch alone, not on the number of ranks or the engine. So they
all give the same losses, no row is repeated to fill a last batch, and a resume needs only the step.
"""

import bisect
import functools
import heapq
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from nbfinetune.data.store.rows import in_tree_order
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Train


def epoch_units(
    lengths: np.ndarray, packing: bool, max_length: int, mix: Sequence[Sequence[int]] = ()
) -> Sequence[Any]:
    """What a batch counts: rows' indices, or with packing lists of them that fill max_length.

    `mix` has each weighted source's number of rows, and how many of them an epoch draws.
    """
    if mix:
        shuffled, ends = np.random.RandomState(0).permutation, np.cumsum([rows for rows, _ in mix])
        parts = zip(ends, mix, strict=True)
        drawn = np.concatenate([np.resize(end - 1 - shuffled(rows), count) for end, (rows, count) in parts])
        drawn.sort()
        return (
            [drawn[pack] for pack in epoch_units(lengths[drawn], True, max_length)]
            if packing
            else drawn.tolist()
        )
    if not packing:
        return range(len(lengths))
    packs: list[list[int]] = []
    # Best fit, longest first. Open packs are grouped by the room they have left.
    rooms: list[int] = []
    by_room: dict[int, list[list[int]]] = {}
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            packs.append([])
            room, pack = max_length, packs[-1]
        else:
            room = rooms[place]
            pack = by_room[room].pop()
            if not by_room[room]:
                del by_room[rooms.pop(place)]
        pack.append(index)
        if room - length not in by_room:
            bisect.insort(rooms, room - length)
        by_room.setdefault(room - length, []).append(pack)
    return packs


class Schedule:
    def __init__(
        self, units: Sequence[Any], global_batch: int, seed: int | None, first_step: int = 0
    ) -> None:
        """With no seed the units keep their order. The first epoch begins at `first_step`."""
        self._units, self._global_batch, self._seed, self._first_step = units, global_batch, seed, first_step
        self._steps_per_epoch = -(-len(units) // global_batch)
        # Two: a step is logged while the next one runs, which may belong to the next epoch.
        self._order = functools.lru_cache(2)(self._new_order)

    @classmethod
    def of(cls, train: Train, plan: Plan, lengths: np.ndarray) -> Self:
        seed = train.seed if train.data_seed is None else train.data_seed
        units = epoch_units(lengths, train.packing, plan.pack_length(train), plan.data.get("mix", ()))
        shuffles = train.train_sampling_strategy == "random"
        return cls(units, plan.global_batch, seed if shuffles else None, plan.first_step)

    def _new_order(self, epoch: int) -> np.ndarray:
        order = np.arange(len(self._units))
        if self._seed is not None:
            # The old generator: unlike the new one, NumPy promises never to change what it gives.
            np.random.RandomState([self._seed, epoch]).shuffle(order)
        return order

    def rows(self, step: int) -> list[int]:
        """The rows of a step, counted from 0."""
        epoch, within = divmod(step - self._first_step, self._steps_per_epoch)
        chosen = self._order(epoch)[within * self._global_batch :][: self._global_batch]
        return [int(row) for unit in chosen for row in np.atleast_1d(self._units[unit])]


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
