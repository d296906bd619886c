"""The attention kernels under autograd, for a model's own layers."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.plain import Heads


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, heads: Heads, ops: Any
    ) -> Tensor:
        """The first three are (1, heads, tokens, head_dim), and the result has the tokens second."""
        tokens, dim = q.shape[2:]
        flat = (x.transpose(1, 2).reshape(tokens, -1) for x in (q, k, v))
        out = q.new_empty((1, tokens, q.shape[1], dim))
        inputs = [x if x.stride(1) == 1 else x.contiguous() for x in flat]
        ctx.save_for_backward(*ops.attention(*inputs, batch, heads, out.view(tokens, -1)))
        ctx.settings = batch, heads, ops
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (batch, heads, ops), saved, tokens = ctx.settings, ctx.saved_tensors, grad.shape[1]
        outs = tuple(x.new_empty(x.shape) for x in saved[:3])
        ops.attention_backward(grad.contiguous().view(tokens, -1), saved, batch, heads, outs)
        return *(x.view(1, tokens, -1, heads.dim).transpose(1, 2) for x in outs), None, None, None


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
        or not kernels.takes_head(q.device, dim)
        or (sinks is not None and sinks.requires_grad)
    ):
        return None
    return _Attention.apply(q.to(v.dtype), k.to(v.dtype), v, batch, Heads(dim, window, scale, sinks), kernels)
