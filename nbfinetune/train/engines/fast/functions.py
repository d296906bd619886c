"""The step's norm and attention under autograd, for a model's own layers."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.plain import Heads

_WIDEST_GROUPS = 8192  # columns that one program of the norm's kernel holds


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, ops: ModuleType) -> Tensor:
        out = x.new_empty(x.shape)
        ctx.save_for_backward(x, ops.norm(x, weight, eps, out, offset), weight)
        ctx.offset, ctx.ops = offset, ops
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        out = grad.new_empty(grad.shape)
        ctx.ops.norm_backward(grad.contiguous(), *ctx.saved_tensors, None, out, ctx.offset)
        return out, None, None, None, None


def rms_norm(ops: ModuleType, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Over the last dimension. `weight` gets no gradient."""
    if x.ndim == 4 and x.stride(1) < x.stride(2):  # the heads were moved before the tokens
        return rms_norm(ops, x.transpose(1, 2), weight, eps, offset).transpose(1, 2)
    width = x.shape[-1]
    if x.ndim == 4 and x.shape[2] * width <= _WIDEST_GROUPS:  # a token's heads go together
        width *= x.shape[2]
    rows = x.reshape(-1, width)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return _Norm.apply(rows, weight, eps, offset, ops).view(x.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, widths: list[int], batch: PackedBatch, heads: Heads, ops: Any
    ) -> Tensor:
        out = qkv.new_empty(len(qkv), widths[0])
        ctx.save_for_backward(*ops.attention(*qkv.split_with_sizes(widths, 1), batch, heads, out))
        ctx.settings = widths, batch, heads, ops
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        widths, batch, heads, ops = ctx.settings
        out = grad.new_empty(len(grad), sum(widths))
        ops.attention_backward(
            grad.contiguous(), ctx.saved_tensors, batch, heads, out.split_with_sizes(widths, 1)
        )
        return out, None, None, None, None


def attend(
    kernels: ModuleType,
    batch: PackedBatch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    scale: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    """A row_attention.Kernel."""
    dim = q.shape[3]
    if (
        dim != v.shape[3]
        or dim > kernels.largest_head(q.device)
        or (sinks is not None and sinks.requires_grad)
    ):
        return None
    qkv = torch.cat([x.squeeze(0).transpose(0, 1).to(v.dtype) for x in (q, k, v)], dim=1).flatten(1)
    widths = [x.shape[1] * dim for x in (q, k, v)]
    return _Attention.apply(qkv, widths, batch, Heads(dim, window, scale, sinks), kernels).view(
        1, len(qkv), -1, dim
    )
