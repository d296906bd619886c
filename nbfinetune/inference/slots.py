"""A batch of sequences that are being written, which rows can join and leave at any token.

It runs the model's own layers, or an engine's. Attention and its cache are ours, so there is no padding.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nbfinetune.compat import cache_keyword
from nbfinetune.inference.graphs import Graphs, kernels_for, uploaded, uses_graphs
from nbfinetune.inference.slot_cache import KeysAndValues, NewestTokens, OnlyStates, States
from nbfinetune.model import row_attention
from nbfinetune.model.loading import is_mixer
from nbfinetune.model.prefix_tree import PrefixTree
from nbfinetune.model.routed_experts import RoutedExperts
from nbfinetune.model.vision import Vision

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, int | None], Tensor]
"""Of a layer's attention module; the new tokens' Q, K and V, as (tokens, heads, head_dim); and a window."""

FAMILIES = (
    *("llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma3_text", "gemma4_text", "gpt_oss", "lfm2", "nemotron_h", "mixtral", "qwen3_vl_text"),
)
"""Those that tests/train/test_generator.py holds to Transformers' `generate`."""
_NAME = "nbfinetune_slots"
_GROWTH = 64  # tokens by which the cache is lengthened
# A graph is of one number of slots and one length of cache, and takes the time of many tokens to record.
_FEWEST_GRAPH_SLOTS, _FEWEST_GRAPH_TOKENS = 64, 1024
_FEWEST_LASTING_SLOTS = 16  # for graphs that are recorded once in a run
_attend: ContextVar[Any] = ContextVar("attend")

AttentionInterface.register(_NAME, lambda *arguments, **options: _attend.get()(*arguments, **options))
AttentionMaskInterface.register(_NAME, row_attention.make_mask)


class _Recording(NamedTuple):
    """Graphs, and the tensors in which they find a batch."""

    graphs: Graphs | None
    newest: Tensor
    places: dict[nn.Module, Tensor]


@dataclass
class TokenStep:
    """An engine's own pass over the decoder. Its weights stay in their places, so its graphs can be kept."""

    hidden: Callable[[Tensor, Tensor, Attend], Tensor]
    """The hidden states of new tokens at their positions."""
    heads: tuple[torch.dtype, int]
    """Their type and width."""
    recording: _Recording | None = None


def has_slots(model: Any) -> bool:
    config = model.config.get_text_config()
    by_length = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("longrope", "dynamic")
    on_one_device = len({parameter.device for parameter in model.parameters()}) == 1
    is_stock = type(config).__module__.startswith("transformers.")
    return config.model_type in FAMILIES and is_stock and on_one_device and not by_length


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@contextmanager
def slots_of(
    model: Any, count: int, longest: int, vision: Vision | None, token_step: TokenStep | None
) -> Iterator["Slots"]:
    """`longest` is the most tokens that a sequence is expected to get."""
    if token_step:  # the model's own layers do not run
        yield Slots(model, count, longest, vision, token_step)
        return
    body = model.get_decoder()
    own, experts = body.config._attn_implementation, RoutedExperts(body)
    body.set_attn_implementation(_NAME)
    experts.turn(on=True)
    try:
        yield Slots(model, count, longest, vision, token_step)
    finally:
        body.set_attn_implementation(own)
        experts.turn(on=False)


class Slots:
    """The sequences fill the first slots, with no gap."""

    def __init__(
        self, model: Any, count: int, longest: int, vision: Vision | None, token_step: TokenStep | None
    ) -> None:
        self._model, self._count, self._device, self._vision = model, count, model.device, vision
        self._longest, self._token_step, self._cache_keyword = longest, token_step, cache_keyword(model)
        self._has_states = not token_step and any(map(is_mixer, model.get_decoder().modules()))
        self._states: States | None = None
        recording = token_step and token_step.recording
        if not recording or len(recording.newest) < count:
            # FSDP and DeepSpeed work in hooks, and on streams of their own, which a graph cannot hold.
            is_hooked = any(layer._forward_pre_hooks for layer in model.get_decoder().layers)
            graphs = Graphs(self._device) if uses_graphs(self._device) and not is_hooked else None
            recording = _Recording(graphs, torch.zeros(count, dtype=torch.int64, device=self._device), {})
        self._graphs, self._newest, places = recording
        self._cache, self._kernels = KeysAndValues(count, places), kernels_for(self._device)
        self.runs_ahead, self._graphs_last = bool(self._graphs), False
        # Only the attention kernel looks up where the cache is.
        if token_step and self._kernels and self._kernels.takes(*token_step.heads):
            token_step.recording, self._graphs_last = recording, True
        self._lengths = list[int]()
        self._shifts = list[int]()  # of the next position from the length: an image may take fewer positions

    def add(self, prompts: list[list[int]], images: list[list[str]]) -> Tensor:
        """Returns the logits that follow each. What the prompts share is computed once."""
        self._make_room(max(map(len, prompts)))
        if not (self._has_states or any(images)):
            return self._read(prompts, None, [])
        # A state runs along all the tokens of a pass, and all images have the same tokens.
        # So each prompt has its own pass.
        logits = []
        for (prompt, names), same in itertools.groupby(zip(prompts, images, strict=True)):
            states = OnlyStates(config=self._model.config) if self._has_states else None
            first = len(self._lengths)
            logits.append(self._read([prompt for _ in same], states, names))
            if states is not None:
                self._states = self._states or States(states, self._count)
                self._states.store(states, slice(first, len(self._lengths)))
        return torch.cat(logits)

    def keep(self, kept: list[int]) -> list[int]:
        """Drops all others, and moves the last ones into the gaps. Returns each sequence's former slot."""
        order, movers = list(range(len(kept))), [slot for slot in kept if slot >= len(kept)]
        gaps = sorted(set(order) - set(kept))
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap], self._newest[gap] = mover, self._newest[mover]
            for held in (self._cache.tensors, self._states.tensors if self._states else []):
                if held:
                    torch._foreach_copy_([each[gap] for each in held], [each[mover] for each in held])
        self._lengths, self._shifts = (
            [each[slot] for slot in order] for each in (self._lengths, self._shifts)
        )
        return order

    def go_on_with(self, tokens: Tensor) -> None:
        """Of the last sequences, or of all: the tokens that the next `step` appends."""
        self._newest[len(self._lengths) - len(tokens) : len(self._lengths)] = tokens

    def step(self) -> Tensor:
        """Appends a token to each sequence, and returns the logits that follow, until the next call."""
        count, given = len(self._lengths), torch.tensor([self._lengths, self._shifts])
        self._lengths = [length + 1 for length in self._lengths]
        self._make_room(max(self._lengths))
        if self._graphs:
            fewest = _FEWEST_LASTING_SLOTS if self._graphs_last else _FEWEST_GRAPH_SLOTS
            # The spare slots get a first token, which the next prompt there overwrites.
            spare = min(_power_of_two(max(count, fewest)), len(self._newest)) - count
            result = self._graphs.run(self._pass, nn.functional.pad(given, (0, spare)))[:count]
        else:
            result = self._pass(uploaded(given, self._device), max(self._lengths))
        return self._model.get_output_embeddings()(result) if self._token_step else result

    def _pass(self, given: Tensor, longest: int | None = None) -> Tensor:
        """The model's logits, or an engine's hidden states. Without `longest` it can be a graph."""
        (lengths, shifts), tokens = given, self._newest[: given.shape[1]]
        newest = functools.cache(lambda: NewestTokens(lengths, longest or self._cache.capacity))

        def attend(
            module: nn.Module, q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any
        ) -> Tensor:
            cache, cap = self._cache[module], options.get("softcap")
            heads = [x.to(cache[0].dtype) for x in (q, k, v)]
            how = window, options.get("scaling") or q.shape[2] ** -0.5, options.get("s_aux")
            if self._kernels and cap is None and self._kernels.takes(cache[0].dtype, q.shape[2]):
                return self._kernels.attend(*heads, self._cache.places[module], lengths, *how)
            return newest().attend(heads, cache, *how, cap)

        def attend_in_model(module: nn.Module, *heads: Tensor, **options: Any) -> tuple[Tensor, None]:
            q, k, v = (x[:, :, 0] for x in heads[:3])
            return attend(module, q, k, v, options.get("sliding_window"), **options)[:, None], None

        if self._token_step:
            return self._token_step.hidden(tokens, lengths + shifts, attend)
        inputs = {"input_ids": tokens[:, None], "position_ids": (lengths + shifts)[:, None]}
        with self._states.of_first(len(tokens)) if self._states else nullcontext() as states:
            return self._logits(attend_in_model, inputs, states, 1)[:, 0]

    def _make_room(self, tokens: int) -> None:
        if tokens <= self._cache.capacity:
            return
        if self._graphs:
            if not self._graphs_last:
                self._graphs.clear()
            ample = _power_of_two(max(tokens, _FEWEST_GRAPH_TOKENS))
            tokens = min(ample, self._longest) if tokens <= self._longest else ample
        self._cache.lengthen(tokens + -tokens % _GROWTH)

    def _read(self, prompts: list[list[int]], states: OnlyStates | None, images: list[str]) -> Tensor:
        """With `images`, the prompts are all the same."""
        tree, lengths = PrefixTree.of(list(map(np.array, prompts)), self._device), list(map(len, prompts))
        positions = tree.positions[sources := self._integers(np.concatenate(tree.paths))]
        slots = self._integers(np.repeat(len(self._lengths) + np.arange(len(prompts)), lengths))

        def attend(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
        ) -> Any:
            k, v = (x[0].transpose(0, 1)[sources] for x in (key, value))
            self._cache.store(module, k, v, slots, positions)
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
        ends, whose = map(self._integers, np.unique([path[-1] for path in tree.paths], return_inverse=True))
        if not self._token_step:
            return self._logits(attend, inputs, states, ends)[0, whose]

        def attend_in_engine(
            module: nn.Module, q: Tensor, k: Tensor, v: Tensor, window: int | None
        ) -> Tensor:
            heads = (x.transpose(0, 1)[None] for x in (q, k, v))
            return attend(module, *heads, row_attention.causal_mask(window))[0][0]

        hidden = self._token_step.hidden(tree.ids, tree.positions, attend_in_engine)
        return self._model.get_output_embeddings()(hidden[ends])[whose]

    def _logits(
        self, attend: Any, inputs: dict[str, Any], states: OnlyStates | None, kept: int | Tensor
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
