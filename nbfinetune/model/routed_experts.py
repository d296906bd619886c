"""LoRA on a mixture of experts, applied to the tokens that each expert is sent.

PEFT adds the adapter to the weights of all experts in every pass. That makes a copy of them, keeps it for the
backward pass, and computes its whole gradient. Here an adapter is two thin grouped products.
"""

from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import is_parametrized
from transformers.integrations.moe import ExpertsInterface

NAME = "nbfinetune_routed"
_ALIGNED = 8  # grouped products need rows that start on 16 bytes


class _Reordered(torch.autograd.Function):
    """`x[order // copies]`. Autograd's own backward pass would sort the indices again, to add up repeats."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.inverse, ctx.copies = inverse, copies
        return x.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = grad.index_select(0, ctx.inverse)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None, None


class _ByPackedStack(torch.autograd.Function):
    """It unpacks the stack again for the backward pass, so only one is ever whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Any, is_transposed: bool, ends: Tensor) -> Tensor:
        ctx.packed, ctx.is_transposed, ctx.ends = packed, is_transposed, ends
        return _product(x, packed.unpacked(), is_transposed, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = _product(grad.contiguous(), ctx.packed.unpacked(), not ctx.is_transposed, ctx.ends)
        return grad, None, None, None


def _product(x: Tensor, stack: Tensor, is_transposed: bool, ends: Tensor) -> Tensor:
    return functional.grouped_mm(x, stack if is_transposed else stack.mT, offs=ends)


def adapter_stacks(wrapper: ParamWrapper, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A times the scale, as (experts, rank, inputs); and B, as (experts, outputs, rank)."""
    a, b = (layers["default"].weight.to(dtype) for layers in (wrapper.lora_A, wrapper.lora_B))
    count, scale = wrapper.num_experts, wrapper.scaling["default"]
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    if spare := -a.shape[1] % _ALIGNED:
        a, b = functional.pad(a, (0, 0, 0, spare)), functional.pad(b, (0, spare))
    return a if scale == 1 else a * scale, b.contiguous()


def _linear(experts: Any, name: str, x: Tensor, chosen: Tensor, ends: Tensor) -> Tensor:
    """`x` is sorted by each token's `chosen` expert. `ends` says where each expert's tokens end."""
    weight = getattr(experts, name)
    x = x.to(weight.dtype)
    if packed := getattr(experts, "packed_stacks", {}).get(name):  # see four_bit_experts.py
        y = _ByPackedStack.apply(x, packed, experts.is_transposed, ends)
        if is_parametrized(experts, name):  # PEFT has added its adapter to the zeros
            y = y + _product(x, weight, experts.is_transposed, ends)
    else:
        y = _product(x, weight, experts.is_transposed, ends)
    if wrapper := getattr(experts, "routed_adapters", {}).get(name):
        a, b = adapter_stacks(wrapper, x.dtype)
        y = y + _product(_product(x, a, False, ends), b, False, ends)
    return y + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else y


def _experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    tokens, each = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(experts.num_experts, device=chosen.device)
    routes = chosen, torch.searchsorted(chosen, numbers, right=True, out_int32=True)
    inverse = order.argsort()
    x = _Reordered.apply(hidden_states, order, inverse, each)
    if experts.has_gate:
        x = experts._apply_gate(_linear(experts, "gate_up_proj", x, *routes))
    else:
        x = experts.act_fn(_linear(experts, "up_proj", x, *routes))
    x = _Reordered.apply(_linear(experts, "down_proj", x, *routes), inverse, order, 1).view(tokens, each, -1)
    return (x * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(NAME, _experts)


def _is_aligned_stack(weight: Tensor | None) -> bool:
    """Under ZeRO-3 a weight has no shape until it is gathered."""
    return weight is not None and weight.ndim == 3 and not any(size % _ALIGNED for size in weight.shape[1:])


def stacks_of(module: nn.Module) -> list[str]:
    """The names of its two stacks, if it is experts that can run here."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return []
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return names if all(_is_aligned_stack(getattr(module, name, None)) for name in names) else []


class RoutedExperts:
    """Switches a decoder between this and PEFT's own way: in all of its layers, or in none."""

    def __init__(self, body: Any) -> None:
        wrappers = [module for module in body.modules() if isinstance(module, ParamWrapper)]
        can_route = all(each.parameter_name in stacks_of(each.get_base_layer()) for each in wrappers)
        self._body, self._own = body, body.config._experts_implementation
        self._wrappers = wrappers if can_route else []

    def turn(self, on: bool) -> None:
        if not self._wrappers:
            return
        self._body.set_experts_implementation(NAME if on else self._own)
        for wrapper in self._wrappers:
            routed = vars(wrapper.get_base_layer()).setdefault("routed_adapters", {})
            routed[wrapper.parameter_name] = wrapper if on else None
            wrapper.set_adapter([] if on else ["default"])
            for layers in (wrapper.lora_A, wrapper.lora_B):
                layers.requires_grad_(True)  # PEFT freezes an adapter that is not active
