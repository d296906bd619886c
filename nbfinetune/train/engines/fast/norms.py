"""A family's RMS norms: which of them the step's norm can stand in for, and that norm under autograd."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nbfinetune.train.engines.fast.plain import HeadSteps


def norm_of(module: Any) -> tuple[float, float] | None:
    """The epsilon of a frozen RMS norm, and what it adds to its weight. Families differ, so it is tried."""
    if not type(module).__name__.endswith("RMSNorm"):
        return None
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    own = dict(module.named_parameters())
    if not eps or own.keys() - {"weight"} or any(p.requires_grad or p.ndim != 1 for p in own.values()):
        return None
    ramp = torch.linspace(1, 2, len(module.weight) if own else 64)
    x = torch.outer(torch.tensor([1, eps**0.5]), ramp.square() - 2)
    try:
        found = torch.func.functional_call(module, dict.fromkeys(own, ramp), x)
    except Exception:  # it counts on a size that no weight tells
        return None
    normed = functional.rms_norm(x, ramp.shape, eps=eps)
    for offset in (0.0, 1.0):
        if found.allclose(normed * (ramp + offset) if own else normed, 1e-4):
            return eps, offset
    return None


def weight_of(norm: Any) -> Tensor | None:
    """A norm with no weight may still have a buffer of that name, which it does not use."""
    return weight if isinstance(weight := getattr(norm, "weight", None), torch.nn.Parameter) else None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, ops: ModuleType) -> Tensor:
        rows, out = x.reshape(-1, len(weight)), x.new_empty(x.shape)
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        ctx.save_for_backward(rows, ops.norm(rows, weight, eps, out.view(rows.shape), offset), weight)
        ctx.offset, ctx.ops = offset, ops
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (rows, scale, weight), out = ctx.saved_tensors, grad.new_empty(grad.shape)
        grad = grad.contiguous().view(rows.shape)
        ctx.ops.norm_backward(grad, rows, scale, weight, None, out.view(rows.shape), ctx.offset)
        return out, None, None, None, None


def rms_norm(ops: ModuleType, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Over the last dimension. `weight` gets no gradient."""
    if x.ndim == 4 and x.stride(1) < x.stride(2):  # the heads were moved before the tokens
        return rms_norm(ops, x.transpose(1, 2), weight, eps, offset).transpose(1, 2)
    if x.ndim == 4 and len(x) == x.stride(3) == 1:
        return ops.finish_heads(x.squeeze(0), HeadSteps(weight, eps, offset))[None]
    return _Norm.apply(x, weight, eps, offset, ops)
