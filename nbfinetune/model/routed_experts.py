"""LoRA on a mixture of experts, applied to the tokens that each expert is sent.

PEFT adds the adapter to the weights of all experts in every pass. That makes a copy of them, keeps it for the
backward pass, and computes its whole gradient. Here an adapter is two thin grouped products.
"""

from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

_NAME = "nbfinetune_routed"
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


def _linear(experts: Any, name: str, x: Tensor, chosen: Tensor, ends: Tensor) -> Tensor:
    """`x` is sorted by each token's `chosen` expert. `ends` says where each expert's tokens end."""
    weight = getattr(experts, name)
    x = x.to(weight.dtype)
    y = functional.grouped_mm(x, weight if experts.is_transposed else weight.mT, offs=ends)
    if wrapper := experts.routed_adapters.get(name):
        left, right, scaling = wrapper.get_delta_factors("default")
        a, b = (left.mT, right.mT) if experts.is_transposed else (right, left)
        spare = -a.shape[1] % _ALIGNED
        a, b = functional.pad(a, (0, 0, 0, spare)).contiguous(), functional.pad(b, (0, spare)).contiguous()
        thin = functional.grouped_mm(x, a.mT, offs=ends) * scaling
        y = y + functional.grouped_mm(thin, b.mT, offs=ends)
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


ExpertsInterface.register(_NAME, _experts)


def _can_route(wrapper: ParamWrapper) -> bool:
    """Under ZeRO-3 a weight has no shape until it is gathered."""
    experts, shape = wrapper.get_base_layer(), wrapper.get_param().shape
    usual = hasattr(experts, "is_transposed") and not getattr(experts, "has_post_expert_norm", False)
    return usual and len(shape) == 3 and shape[1] % _ALIGNED == shape[2] % _ALIGNED == 0


class RoutedExperts:
    """Switches a decoder between this and PEFT's own way: in all of its layers, or in none."""

    def __init__(self, body: Any) -> None:
        wrappers = [module for module in body.modules() if isinstance(module, ParamWrapper)]
        supported = hasattr(functional, "grouped_mm") and hasattr(ParamWrapper, "get_delta_factors")
        self._body, self._own = body, body.config._experts_implementation
        self._wrappers = wrappers if supported and all(map(_can_route, wrappers)) else []
        for experts in filter(self._is_experts, body.modules()):
            own = (each for each in self._wrappers if each.get_base_layer() is experts)
            experts.routed_adapters = {wrapper.parameter_name: wrapper for wrapper in own}

    @staticmethod
    def _is_experts(module: nn.Module) -> bool:
        return hasattr(module, "is_transposed") and hasattr(module, "has_gate")

    def turn(self, on: bool) -> None:
        if not self._wrappers:
            return
        self._body.set_experts_implementation(_NAME if on else self._own)
        for wrapper in self._wrappers:
            wrapper.set_adapter([] if on else ["default"])
            for layers in (wrapper.lora_A, wrapper.lora_B):
                layers.requires_grad_(True)  # PEFT freezes an adapter that is not active
