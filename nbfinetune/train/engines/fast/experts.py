"""A mixture's gated experts and their adapters, forward and backward by hand.

The router's weight is applied before the way down, so the experts' results need not be kept for its gradient.
Of a token's copies only gate and up are kept.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm
from torch.nn.utils.parametrize import is_parametrized

from nbfinetune.model.routed_experts import adapter_stacks, stacks_of
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.plain import Gating, Routes

_STACKS = ["gate_up_proj", "down_proj"]


def gating_of(module: Any) -> Gating | None:
    """If it is frozen experts with a gate that we know. Families differ, so it is tried."""
    if stacks_of(module) != _STACKS or any(parameter.requires_grad for parameter in module.parameters()):
        return None
    choices = [Gating(), Gating(gelu=True)]
    if getattr(module, "alpha", None) and getattr(module, "limit", None):
        choices.append(Gating(alpha=float(module.alpha), limit=float(module.limit)))
    x = torch.linspace(-5.5, 5.5, 256).pow(3)[torch.arange(256) * 37 % 256].view(4, 64)
    try:
        found = module._apply_gate(x)
    except Exception:  # it counts on its sizes
        return None
    fitting = (
        each
        for each in choices
        if found.shape == (4, 32) and found.allclose(plain.gated(x, each), 1e-5, 1e-6)
    )
    return next(fitting, None)


def _stack(experts: Any, name: str) -> Tensor:
    """As (experts, outputs, inputs). One in 4 bits is unpacked for each product, and not kept."""
    packed = getattr(experts, "packed_stacks", {}).get(name)
    stack = packed.unpacked() if packed else getattr(experts, name)
    return stack.mT if experts.is_transposed else stack


def _routes(index: Tensor, count: int) -> Routes:
    chosen, order = index.flatten().short().sort(stable=True)  # short keys take a quarter of the passes
    ends = torch.searchsorted(chosen, torch.arange(count, device=index.device), right=True, out_int32=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=index.device))
    return Routes(chosen, ends, order, order // index.shape[1], inverse.view_as(index))


def _through(x: Tensor, first: Tensor | None, second: Tensor | None, ends: Tensor) -> tuple[Any, Any]:
    """An adapter's thin product, and its term."""
    if first is None or second is None:
        return None, None
    return (thin := grouped_mm(x, first, offs=ends)), grouped_mm(thin, second, offs=ends)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routes: Routes, how: Any, *adapters: Any) -> Tensor:
        (ops, gating, experts), ends = how, routes.ends
        a, b, down_a, down_b = (None if each is None else each.mT for each in adapters)
        copies = x.index_select(0, routes.tokens)
        gate_up = grouped_mm(copies, _stack(experts, "gate_up_proj").mT, offs=ends)
        thin, term = _through(copies, a, b, ends)
        bias = experts.gate_up_proj_bias if experts.has_bias else None
        active = ops.gate_experts(gate_up, term, bias, routes, weights, gating)
        del copies, term
        y = grouped_mm(active, _stack(experts, "down_proj").mT, offs=ends)
        down_thin, term = _through(active, down_a, down_b, ends)
        ctx.save_for_backward(x, weights, gate_up, thin, down_thin, *adapters, *routes)
        ctx.how = how
        return ops.sum_experts(y, term, routes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weights, gate_up, thin, down_thin, a, b, down_a, down_b, *rest = ctx.saved_tensors
        (ops, gating, experts), routes = ctx.how, Routes(*rest)

        def outer(left: Tensor | None, right: Tensor | None) -> Tensor | None:
            return None if left is None or right is None else grouped_mm(left.T, right, offs=routes.ends)

        grad = grad.index_select(0, routes.tokens)
        active = grouped_mm(grad, _stack(experts, "down_proj"), offs=routes.ends)
        thin_grad, term = _through(grad, down_b, down_a, routes.ends)
        down_b_grad = outer(grad, down_thin)
        weights_grad = ops.gate_experts_backward(active, term, gate_up, routes, weights, gating)
        down_a_grad = outer(thin_grad, active)
        del grad, active, term
        thin_grad, term = _through(gate_up, b, a, routes.ends)
        x_grad = ops.sum_experts(
            grouped_mm(gate_up, _stack(experts, "gate_up_proj"), offs=routes.ends), term, routes
        )
        del term
        a_grad = None if a is None else outer(thin_grad, x.index_select(0, routes.tokens))
        return x_grad, weights_grad, None, None, a_grad, outer(gate_up, thin), down_a_grad, down_b_grad


def run_experts(
    ops: ModuleType, gating: Gating, experts: Any, hidden_states: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    if is_parametrized(experts):  # PEFT has added an adapter to the weights
        return type(experts).forward(experts, hidden_states, index, weights)
    dtype, wrappers = experts.down_proj.dtype, getattr(experts, "routed_adapters", {})
    adapters = [
        matrix
        for name in _STACKS
        for matrix in (adapter_stacks(wrappers[name], dtype) if wrappers.get(name) else (None, None))
    ]
    routes, how = _routes(index, experts.num_experts), (ops, gating, experts)
    with torch.autocast("cuda", enabled=False):
        y = _Experts.apply(hidden_states.to(dtype), weights.contiguous(), routes, how, *adapters)
    if experts.has_bias:
        shares = weights.new_zeros(len(index), experts.num_experts).scatter(1, index, weights)
        y = torch.addmm(y, shares.to(dtype), experts.down_proj_bias.to(dtype))
    return y.to(hidden_states.dtype)
