"""Attention within each row of a packed batch, for any model that uses Transformers' attention interface.

The model's own mask function says which tokens see which, so windows and chunks need no knowledge here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from nbfinetune.model.prefix_tree import PrefixTree

NAME = "nbfinetune_rows"
_QUERIES_AT_ONCE = 512  # whose scores exist at once, where torch has no fused kernel


@dataclass(frozen=True)
class Mask:
    allows: Callable[..., Tensor]
    causal_up_to: float
    """A row of this length or less needs no mask but the causal one."""

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask":
        """Gemma 4 takes the whole of its masks by slices."""
        if any(part.start or part.stop for part in index):
            raise IndexError("Only the whole of this mask can be taken.")
        return self

    def of(self, queries: Tensor, keys: Tensor) -> Tensor:
        """For tokens at these positions, as (queries, keys)."""
        first = queries.new_zeros(1, 1)  # of the batch, and of the heads
        return self.allows(first, first, queries[:, None], keys[None]).expand(len(queries), len(keys))


Kernel = Callable[[Tensor, Tensor, Tensor, int | None, float | None, Tensor | None], Tensor | None]
"""Causal attention for all rows at once, of Q, K, V, a window, a scale and sinks. None if it cannot."""


@dataclass(frozen=True)
class Rows:
    lengths: list[int]
    kernel: Kernel | None = None


def make_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, torch.inf if mask_function is causal_mask_function else local_size or 0)


def causal_mask(window: int | None) -> Mask:
    return make_mask(sliding_window_causal_mask_function(window) if window else causal_mask_function)


def attention(
    module: nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask,
    *,
    rows: Rows | PrefixTree,
    with_images: bool = False,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`s_aux` are the sinks.

    `with_images`, the mask may let an image's tokens see later ones, and knows them by their place in
    the batch. Transformers gives (1, heads, tokens, head_dim), and wants the heads third.
    """
    # A mask with a limit may be of chunks, and not of a window. Then the model names no window.
    is_causal = attention_mask.causal_up_to == (sliding_window or torch.inf) and not (
        with_images and sliding_window
    )
    if isinstance(rows, Rows) and rows.kernel and is_causal and softcap is None and not dropout:
        found = rows.kernel(query, key, value, sliding_window, scaling, s_aux)
        if found is not None:
            return found, None
    # Only flash attention takes shared keys, and it takes neither a mask nor the widest heads.
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    query, key, mask = query.to(value.dtype), key.to(value.dtype), attention_mask
    scale, is_plain = scaling or query.shape[-1] ** -0.5, softcap is None and s_aux is None

    def attend(q: Tensor, k: Tensor, v: Tensor, seen: Callable[[], Tensor]) -> Tensor:
        if is_plain:
            return functional.scaled_dot_product_attention(q, k, v, seen(), dropout, scale=scale)
        sinks = None if s_aux is None else s_aux.view(1, -1, 1, 1)
        scored = lambda q, k, v: by_scores(q, k, v, seen(), dropout, softcap, sinks)  # noqa: E731
        return checkpoint(scored, q * scale, k, v, use_reentrant=False)

    parts = []
    if isinstance(rows, PrefixTree):
        for block in rows.blocks:
            seen = block.seen & mask.of(rows.positions[block.queries], rows.positions[block.keys])
            q, k, v = query[:, :, block.queries], key[:, :, block.keys], value[:, :, block.keys]
            parts.append(attend(q, k, v, seen.detach))
    else:
        both_ways, offset = with_images and mask.causal_up_to < torch.inf, 0
        for q, k, v in zip(*(x.split(rows.lengths, dim=2) for x in (query, key, value)), strict=True):
            length = q.shape[2]
            if is_plain and length <= mask.causal_up_to and not both_ways:
                parts.append(
                    functional.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale)
                )
                continue
            places, size = (
                torch.arange(offset, offset + length, device=q.device),
                length if is_plain else _QUERIES_AT_ONCE,
            )
            offset += length * both_ways
            for start in range(0, length, size):
                own, end = slice(start, start + size), length if both_ways else start + size
                parts.append(
                    attend(
                        q[:, :, own],
                        k[:, :, :end],
                        v[:, :, :end],
                        partial(mask.of, places[own], places[:end]),
                    )
                )
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1), None


def by_scores(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, dropout: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """`q` is scaled already. A sink is one more key for each head, with no value."""
    scores, keys = (q @ k.mT).float(), k.shape[2]
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().expand(*scores.shape[:3], 1)], dim=-1)
    return functional.dropout(scores.softmax(-1)[..., :keys].to(v.dtype), dropout) @ v


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
