"""What is kept of the sequences that are being written: keys and values, and other layers' states.

Each tensor has a row for every slot, so that it stays in its place while sequences come and go.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache

from nbfinetune.inference.graphs import uploaded
from nbfinetune.model.row_attention import by_scores


class NewestTokens:
    """One for each of the first slots. The layers of a pass share their masks."""

    def __init__(self, positions: Tensor, longest: int) -> None:
        self._positions, self._slots = positions, torch.arange(len(positions), device=positions.device)
        behind = (positions[:, None] - torch.arange(longest, device=positions.device))[:, None, None]
        self._seen = functools.cache(lambda window: (behind >= 0) & (behind < (window or longest)))

    def attend(
        self,
        heads: list[Tensor],
        cache: list[Tensor],
        window: int | None,
        scale: float,
        sinks: Tensor | None,
        cap: float | None = None,
    ) -> Tensor:
        """Stores K and V, and attends. `heads` are Q, K and V, as (slots, heads, head_dim)."""
        (q, k, v), seen = heads, self._seen(window)
        for held, new in zip(cache, (k, v), strict=True):
            held[self._slots, :, self._positions] = new
        keys, values = (held[: len(q), :, : seen.shape[3]] for held in cache)
        # The heads that share a key are that key's queries, so the cache is read once.
        q = q.unflatten(1, (k.shape[1], -1))
        if cap is None and sinks is None:
            return functional.scaled_dot_product_attention(q, keys, values, seen, scale=scale).flatten(1, 2)
        sinks = None if sinks is None else sinks.view(1, *q.shape[1:3], 1)
        return by_scores(q * scale, keys, values, seen, 0.0, cap, sinks).flatten(1, 2)


def place_of(cache: list[Tensor]) -> Tensor:
    """The two addresses, and a row's length. Through it a graph finds a cache that has moved."""
    keys, values = cache
    return uploaded(torch.tensor([keys.data_ptr(), values.data_ptr(), keys.shape[2]]), keys.device)


class KeysAndValues:
    """For each attention module, two tensors of (slots, heads, tokens, head_dim)."""

    def __init__(self, count: int, places: dict[nn.Module, Tensor]) -> None:
        """`places` are kept up to date, in place: see `place_of`."""
        self._count, self.capacity, self.places = count, 0, places
        self._held: dict[nn.Module, list[Tensor]] = {}

    def __getitem__(self, module: nn.Module) -> list[Tensor]:
        return self._held[module]

    def lengthen(self, capacity: int) -> None:
        for module, pair in self._held.items():
            self._hold(module, [functional.pad(held, (0, 0, 0, capacity - self.capacity)) for held in pair])
        self.capacity = capacity

    def store(
        self, module: nn.Module, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor
    ) -> None:
        """`keys` and `values` are (tokens, heads, head_dim)."""
        if module not in self._held:
            shapes = ((self._count, x.shape[1], self.capacity, x.shape[2]) for x in (keys, values))
            self._hold(module, [values.new_zeros(shape) for shape in shapes])
        for held, new in zip(self._held[module], (keys, values), strict=True):
            held[slots, :, positions] = new.to(held.dtype)

    @property
    def tensors(self) -> list[Tensor]:
        return [held for pair in self._held.values() for held in pair]

    def _hold(self, module: nn.Module, pair: list[Tensor]) -> None:
        self._held[module], place = pair, place_of(pair)
        self.places.setdefault(module, place).copy_(place)


class OnlyStates(DynamicCache):
    """Keeps the states of convolutions and linear attention, and leaves keys and values alone."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def places(self) -> Iterator[tuple[dict[Any, Tensor], Any]]:
        """Each state's dictionary and key. A layer has one of each kind, or in newer Transformers several."""
        for layer in self.layers:
            for name in ("conv_states", "recurrent_states"):
                if isinstance(held := getattr(layer, name, None), Tensor):
                    yield vars(layer), name
                elif held:
                    yield from ((held, key) for key, state in held.items() if state is not None)


class States:
    def __init__(self, first: OnlyStates, count: int) -> None:
        """`first` is of any one prompt, and is taken over."""
        self._cache, self._places = first, list(first.places())
        self.tensors = [place[key].new_zeros(count, *place[key].shape[1:]) for place, key in self._places]

    def store(self, of_prompt: OnlyStates, slots: slice) -> None:
        for held, (place, key) in zip(self.tensors, of_prompt.places(), strict=True):
            held[slots] = place[key]

    @contextmanager
    def of_first(self, slots: int) -> Iterator[OnlyStates]:
        """For a pass of the model, which changes them."""
        views = [held[:slots] for held in self.tensors]
        for view, (place, key) in zip(views, self._places, strict=True):
            place[key] = view
        yield self._cache
        for view, (place, key) in zip(views, self._places, strict=True):
            if place[key] is not view:
                view.copy_(place[key])
