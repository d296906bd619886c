"""Attention within each row of a packed batch, for any model that uses Transformers' attention interface.

The model's own mask function says which tokens see which, so windows and chunks need no knowledge here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

NAME = "nbfinetune_rows"
_QUERIES_AT_ONCE = 512  # whose scores exist at once, where torch has no fused kernel


@dataclass(frozen=True)
class _Mask:
    allows: Callable[..., Tensor]
    causal_up_to: float
    """A row of this length or less needs no mask but the causal one."""

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 takes the whole of its masks by slices."""
        if any(part.start or part.stop for part in index):
            raise IndexError("Only the whole of this mask can be taken.")
        return self

    def of(self, queries: range, keys: int, device: torch.device) -> Tensor:
        query = torch.arange(queries.start, queries.stop, device=device)[:, None]
        first = query.new_zeros(1, 1)  # of the batch, and of the heads
        return self.allows(first, first, query, torch.arange(keys, device=device)[None]).expand(-1, keys)


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, torch.inf if mask_function is causal_mask_function else local_size or 0)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    *,
    row_lengths: list[int],
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Transformers gives (1, heads, tokens, head_dim), and wants the heads third. `s_aux` are the sinks."""
    # Only flash attention takes shared keys, and it takes neither a mask nor the widest heads.
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scale, mask, rows = scaling or query.shape[-1] ** -0.5, attention_mask, []
    for q, k, v in zip(
        *(x.to(value.dtype).split(row_lengths, dim=2) for x in (query, key, value)), strict=True
    ):
        length = q.shape[2]
        if softcap is None and s_aux is None:
            seen = None if length <= mask.causal_up_to else mask.of(range(length), length, q.device)
            rows.append(
                functional.scaled_dot_product_attention(q, k, v, seen, dropout, seen is None, scale=scale)
            )
            continue
        for start in range(0, length, _QUERIES_AT_ONCE):
            end = min(start + _QUERIES_AT_ONCE, length)
            parts = q[:, :, start:end] * scale, k[:, :, :end], v[:, :, :end]
            rows.append(checkpoint(_by_scores, *parts, mask, dropout, softcap, s_aux, use_reentrant=False))
    return torch.cat([row.transpose(1, 2) for row in rows], dim=1), None


def _by_scores(
    q: Tensor, k: Tensor, v: Tensor, mask: _Mask, dropout: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """For the last queries among the keys. A sink is one more key for each head, with no value."""
    scores, keys = (q @ k.mT).float(), k.shape[2]
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~mask.of(range(keys - q.shape[2], keys), keys, q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return functional.dropout(scores.softmax(-1)[..., :keys].to(v.dtype), dropout) @ v


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
