"""Which rows make up each optimizer step.

That depends on the seed and the global batch alone, not on the number of ranks or the engine. So they
all give the same losses, no row is repeated to fill a last batch, and a resume needs only the step.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Train

_STEPS_WEIGHED = 2000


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


def order_seed(train: Train) -> int | None:
    if train.train_sampling_strategy != "random":
        return None
    return train.seed if train.data_seed is None else train.data_seed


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
        units = epoch_units(lengths, train.packing, plan.pack_length(train), plan.data.get("mix", ()))
        return cls(units, plan.global_batch, order_seed(train), plan.first_step)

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

    def tokens(self, lengths: np.ndarray, last_step: int, ranks: int) -> list[int]:
        """A rank's share of each step, for the memory estimate. Of a long run it takes the first steps."""
        count, sums = min(last_step - self._first_step, _STEPS_WEIGHED), list[int]()
        for epoch in range(-(-count // self._steps_per_epoch)):
            chosen = self._order(epoch)[: count * self._global_batch].tolist()
            if isinstance(self._units, range):
                sizes = lengths[chosen]
            else:
                sizes = np.array([lengths[self._units[unit]].sum() for unit in chosen])
            sums += np.add.reduceat(sizes, range(0, len(sizes), self._global_batch), dtype=int).tolist()
        return [-(-size // ranks) for size in sums[:count]]
