"""A batch of sequences that are being written, which rows can join and leave at any token.

It runs the model's own layers. Only the attention and its cache are ours, so there is no padding.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from nbfinetune.compat import cache_keyword
from nbfinetune.model import row_attention
from nbfinetune.model.loading import is_mixer
from nbfinetune.model.prefix_tree import PrefixTree
from nbfinetune.model.routed_experts import RoutedExperts
from nbfinetune.model.vision import Vision

FAMILIES = (
    *("llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma3_text", "gemma4_text", "gpt_oss", "lfm2", "nemotron_h", "mixtral", "qwen3_vl_text"),
)
"""Those that tests/train/test_generator.py holds to Transformers' `generate`."""
_NAME = "nbfinetune_slots"
_GROWTH = 64  # tokens by which the cache is lengthened
_attend: ContextVar[Any] = ContextVar("attend")

AttentionInterface.register(_NAME, lambda *arguments, **options: _attend.get()(*arguments, **options))
AttentionMaskInterface.register(_NAME, row_attention.make_mask)


def has_slots(model: Any) -> bool:
    config = model.config.get_text_config()
    by_length = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("longrope", "dynamic")
    on_one_device = len({parameter.device for parameter in model.parameters()}) == 1
    is_stock = type(config).__module__.startswith("transformers.")
    return config.model_type in FAMILIES and is_stock and on_one_device and not by_length


class _States(DynamicCache):
    """Keeps the states of convolutions and linear attention, and leaves keys and values alone."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def extend(self, other: "_States") -> None:
        for ours, theirs in zip(self.layers, other.layers, strict=True):
            for name in ("conv_states", "recurrent_states"):
                if isinstance(held := getattr(ours, name, None), Tensor):
                    setattr(ours, name, torch.cat([held, getattr(theirs, name)]))
                elif held:
                    more = getattr(theirs, name)
                    held |= {
                        key: torch.cat([state, more[key]]) for key, state in held.items() if state is not None
                    }


@contextmanager
def slots_of(model: Any, count: int, vision: Vision | None) -> Iterator["Slots"]:
    body = model.get_decoder()
    own, experts = body.config._attn_implementation, RoutedExperts(body)
    body.set_attn_implementation(_NAME)
    experts.turn(on=True)
    try:
        yield Slots(model, count, vision)
    finally:
        body.set_attn_implementation(own)
        experts.turn(on=False)


class Slots:
    """The sequences fill the first slots, with no gap."""

    def __init__(self, model: Any, count: int, vision: Vision | None) -> None:
        self._model, self._count, self._device, self._vision = model, count, model.device, vision
        self._cache_keyword = cache_keyword(model)
        self._has_states = any(map(is_mixer, model.get_decoder().modules()))
        self._states: _States | None = None
        self._cache: dict[
            nn.Module, list[Tensor]
        ] = {}  # keys and values, as (slots, heads, tokens, head_dim)
        self._lengths: list[int] = []
        self._shifts: list[
            int
        ] = []  # of the next position from the length: an image may take fewer positions

    def add(self, prompts: list[list[int]], images: list[list[str]]) -> Tensor:
        """Returns the logits that follow each. What the prompts share is computed once."""
        if not (self._has_states or any(images)):
            return self._read(prompts, None, [])
        # A state runs along all the tokens of a pass, and all images have the same tokens.
        # So each prompt has its own pass.
        logits = []
        for (prompt, names), same in itertools.groupby(zip(prompts, images, strict=True)):
            states, copies = _States(config=self._model.config) if self._has_states else None, len(list(same))
            logits.append(self._read([prompt] * copies, states, names))
            if states is None:
                continue
            states.reorder_cache(self._integers([0] * copies))
            if self._states is None:
                self._states = states
            else:
                self._states.extend(states)
        return torch.cat(logits)

    def keep(self, kept: list[int]) -> list[int]:
        """Drops all others, and moves the last ones into the gaps. Returns each sequence's former slot."""
        order, movers = list(range(len(kept))), [slot for slot in kept if slot >= len(kept)]
        gaps = sorted(set(order) - set(kept))
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap], length = mover, self._lengths[mover]
            for held in itertools.chain.from_iterable(self._cache.values()):
                held[gap, :, :length] = held[mover, :, :length]
        self._lengths, self._shifts = (
            [each[slot] for slot in order] for each in (self._lengths, self._shifts)
        )
        if not order:
            self._states = None
        elif self._states is not None:
            self._states.reorder_cache(self._integers(order))
        return order

    def step(self, tokens: list[int]) -> Tensor:
        """Appends a token to each sequence, and returns the logits that follow."""
        positions, count, longest = self._integers(self._lengths), len(tokens), max(self._lengths) + 1
        slots, places = (torch.arange(size, device=self._device) for size in (count, longest))
        seen_under = cache(lambda mask: mask.of(positions, places)[:, None, None])

        def attend(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
        ) -> Any:
            held = self._store(module, key[:, :, 0], value[:, :, 0], slots, positions, longest)
            k, v = (each[:count, :, :longest] for each in held)
            # The heads that share a key are that key's queries, so the cache is read once.
            q = query.to(v.dtype).reshape(count, k.shape[1], -1, query.shape[-1])
            seen, scale = seen_under(attention_mask), options.get("scaling") or q.shape[-1] ** -0.5
            if (cap := options.get("softcap")) is None and options.get("s_aux") is None:
                result = functional.scaled_dot_product_attention(q, k, v, seen, scale=scale)
            else:
                sinks = None if options.get("s_aux") is None else options["s_aux"].view(1, *q.shape[1:3], 1)
                result = row_attention.by_scores(q * scale, k, v, seen, 0.0, cap, sinks)
            return result.reshape(count, 1, query.shape[1], -1), None

        self._lengths = [length + 1 for length in self._lengths]
        inputs = {
            "input_ids": self._integers(tokens)[:, None],
            "position_ids": (positions + self._integers(self._shifts))[:, None],
        }
        return self._logits(attend, inputs, self._states, 1)[:, 0]

    def _read(self, prompts: list[list[int]], states: _States | None, images: list[str]) -> Tensor:
        """With `images`, the prompts are all the same."""
        tree, lengths = PrefixTree.of(list(map(np.array, prompts)), self._device), list(map(len, prompts))
        sources = self._integers(np.concatenate(tree.paths))
        slots = self._integers(np.repeat(len(self._lengths) + np.arange(len(prompts)), lengths))

        def attend(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
        ) -> Any:
            k, v = (x[0].transpose(0, 1)[sources] for x in (key, value))
            self._store(module, k, v, slots, tree.positions[sources], max(lengths))
            return row_attention.attention(
                module,
                query,
                key,
                value,
                *mask,
                rows=row_attention.Rows(lengths[:1]) if images else tree,
                with_images=bool(images),
                **options,
            )

        inputs, shift = {"input_ids": tree.ids[None], "position_ids": tree.positions[None]}, 0
        if self._vision and images:
            inputs |= self._vision.inputs(tree.ids[None], images)
            if (spatial := self._vision.positions(tree.ids[None], lengths[:1], inputs)) is not None:
                inputs["position_ids"], shift = spatial, int(spatial.max()) + 1 - lengths[0]
        self._lengths += lengths
        self._shifts += [shift] * len(prompts)
        ends, whose = np.unique([path[-1] for path in tree.paths], return_inverse=True)
        logits = self._logits(attend, inputs, states, self._integers(ends))
        return logits[0, self._integers(whose)]

    def _store(
        self, module: nn.Module, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor, longest: int
    ) -> list[Tensor]:
        """`keys` and `values` are (tokens, heads, head_dim)."""
        if module not in self._cache:
            self._cache[module] = [
                values.new_zeros(self._count, x.shape[1], 0, x.shape[2]) for x in (keys, values)
            ]
        held = self._cache[module]
        if (lacking := longest - held[0].shape[2]) > 0:
            held[:] = [functional.pad(each, (0, 0, 0, lacking + -longest % _GROWTH)) for each in held]
        for each, new in zip(held, (keys, values), strict=True):
            each[slots, :, positions] = new.to(each.dtype)
        return held

    def _logits(
        self, attend: Any, inputs: dict[str, Any], states: _States | None, kept: int | Tensor
    ) -> Tensor:
        before = _attend.set(attend)
        try:
            # With no mask, Transformers would take each jump in the positions for the start of a row.
            inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
            inputs |= {self._cache_keyword: states, "use_cache": states is not None, "logits_to_keep": kept}
            return self._model(**inputs).logits
        finally:
            _attend.reset(before)

    def _integers(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)
