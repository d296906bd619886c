"""Attention over long rows on a Hopper GPU, by cuDNN, which is a third quicker there than our kernels.

cuDNN makes a plan for each new length, so on shorter rows it would lose. It has the interface of plain.py's.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.plain import Heads

SHORTEST = 8192
_MOST_QUERIES = 32 * 16384  # tokens times heads in one call, which bounds the backward pass's workspace


def takes(batch: PackedBatch, heads: Heads) -> bool:
    return (
        min(batch.lengths) >= SHORTEST
        and heads.dim in (64, 128)
        and heads.window is None
        and heads.sinks is None
        and torch.backends.cudnn.is_available()
        and not torch.are_deterministic_algorithms_enabled()  # it adds up Q's gradient in any order
    )


def _calls(batch: PackedBatch, heads: Heads, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Some heads of one row, as (1, heads, tokens, columns). Q and K come first."""
    queries, keys = (x.shape[1] // heads.dim for x in tensors[:2])
    for row in zip(*(x.split(batch.lengths) for x in tensors), strict=True):
        fitting = (n for n in range(1, keys) if not keys % n and len(row[0]) * queries <= n * _MOST_QUERIES)
        calls = next(fitting, keys)
        parts = [x.unflatten(1, (calls, -1, heads.dim if x.shape[1] != queries else 1)) for x in row]
        yield from ([x[None, :, call].transpose(1, 2) for x in parts] for call in range(calls))


def _dense(x: Tensor) -> Tensor:
    """Torch's cache of plans does not tell other strides of the result and of its gradient apart."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def attention(q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, heads: Heads, out: Tensor) -> Any:
    log_sums = q.new_empty((len(q), q.shape[1] // heads.dim), dtype=torch.float32)
    for *qkv, own_out, own_sums in _calls(batch, heads, q, k, v, out, log_sums):
        found = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *qkv, None, True, 0.0, True, scale=heads.scale
        )
        own_out.copy_(found[0])
        own_sums.copy_(found[1].view_as(own_sums))
    return q, k, v, out, log_sums


def attention_backward(
    grad: Tensor, saved: Any, batch: PackedBatch, heads: Heads, outs: tuple[Tensor, Tensor, Tensor]
) -> None:
    no_seed = grad.new_zeros((), dtype=torch.int64)
    for q, k, v, out, log_sums, own_grad, *own_outs in _calls(batch, heads, *saved, grad, *outs):
        found = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            _dense(own_grad), q, k, v, _dense(out), log_sums.contiguous(), no_seed, no_seed,
            None, None, None, q.shape[2], q.shape[2], 0.0, True, scale=heads.scale,
        )  # fmt: skip
        for own_out, result in zip(own_outs, found, strict=True):
            own_out.copy_(result)
