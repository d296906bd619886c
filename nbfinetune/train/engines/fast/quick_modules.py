"""Quicker forward passes for the modules that most families share. They read the modules' own weights.

prepare/packing_check.py holds them to the model's own, before the engine is chosen.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.delta_check import delta_rule_error
from nbfinetune.train.engines.fast.folded_mlps import FoldedMlps
from nbfinetune.train.engines.fast.functions import rms_norm

_DELTA_NETS = "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"
_DELTA_TOLERANCE = 0.05
_KEY_EPS = 1e-6  # of the delta rule's queries and keys, which Transformers has in no config


def _norm_of(module: Any) -> tuple[float, float] | None:
    """The epsilon of a frozen RMS norm, and what it adds to its weight. Families differ, so it is tried."""
    if not type(module).__name__.endswith("RMSNorm"):
        return None
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not eps or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    if module.weight.requires_grad or module.weight.ndim != 1:
        return None
    weight = torch.linspace(1, 2, len(module.weight))
    x = torch.outer(torch.tensor([1, eps**0.5]), weight.square() - 2)
    found = torch.func.functional_call(module, {"weight": weight}, x)
    normed = functional.rms_norm(x, weight.shape, eps=eps)
    for offset in (0.0, 1.0):
        if found.allclose(normed * (weight + offset), 1e-4):
            return eps, offset
    return None


def _is_plain_lora(module: nn.Module) -> bool:
    return (
        isinstance(module, lora.LoraLayer)
        and isinstance(module.get_base_layer(), nn.Linear)
        and module.active_adapters == list(module.lora_A) == ["default"]
        and not (module.lora_variant or module.lora_bias["default"])
    )


def _lora(module: Any, x: Tensor) -> Tensor:
    """PEFT's own copies x to fp32 and back, and makes three more tensors of the output's size."""
    rows = x.flatten(0, -2)
    y = module.base_layer(rows)
    a, b = (matrices["default"].weight.to(y.dtype) for matrices in (module.lora_A, module.lora_B))
    thin = functional.linear(module.lora_dropout["default"](rows).to(y.dtype), a)
    # The output of bitsandbytes' layer is a view, which autograd does not let us change.
    add = y.addmm_ if type(module.base_layer) is nn.Linear else y.addmm
    return add(thin, b.T, alpha=module.scaling["default"]).unflatten(0, x.shape[:-1])


class QuickModules:
    def __init__(
        self, modules: list[nn.Module], ops: ModuleType, batch: Callable[[], PackedBatch], mlps: FoldedMlps
    ) -> None:
        """`batch` gives the rows that are being run."""
        self._ops, self._batch, self._delta_rule, self._mlps = ops, batch, ops.delta_rule, mlps.forwards
        found = {module: self._forward_for(module) for module in modules}
        self._forwards = {module: partial(forward, module) for module, forward in found.items() if forward}

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._forwards

    def check_delta_kernels(self, device: Device, dtype: torch.dtype) -> str | None:
        """Some releases of Triton miscompile such kernels for some GPUs. If so, plain torch takes over."""
        net: Any = next((module for module in self._forwards if type(module).__name__ in _DELTA_NETS), None)
        if net is None or self._delta_rule is plain.delta_rule or not device.on_gpu:
            return None
        shapes = (net.num_k_heads, net.head_k_dim), (net.num_v_heads, net.head_v_dim)
        if (error := delta_rule_error(self._delta_rule, *shapes, device, dtype)) <= _DELTA_TOLERANCE:
            return None
        self._delta_rule = plain.delta_rule
        return f"its kernels for the delta rule are off by {error:.0%} on this GPU"

    def turn(self, on: bool) -> None:
        """Turn it on for each pass: with Hub kernels, a model's `train` and `eval` reset its modules."""
        for module, forward in self._forwards.items():
            if on:
                vars(module)["forward"] = forward
            else:
                vars(module).pop("forward", None)

    def _forward_for(self, module: nn.Module) -> Callable[..., Tensor] | None:
        if "forward" in vars(module):  # something else has replaced it
            return None
        if module in self._mlps:
            return self._mlp
        if norm := _norm_of(module):
            return partial(self._norm, *norm)
        if _is_plain_lora(module):
            return _lora
        if type(module).__name__ in _DELTA_NETS:
            return self._gated_delta_net
        return self._short_convolution if type(module).__name__ == "Lfm2ShortConv" else None

    def _norm(self, eps: float, offset: float, module: Any, x: Tensor, *more: Any, **named: Any) -> Tensor:
        if more or named:  # a gate, or a residual
            return type(module).forward(module, x, *more, **named)
        return rms_norm(self._ops, x, module.weight, eps, offset)

    def _mlp(self, module: Any, x: Tensor, *more: Any, **named: Any) -> Tensor:
        return type(module).forward(module, x, *more, **named) if more or named else self._mlps[module](x)

    def _convolve(self, convolution: Any, x: Tensor, silu: bool) -> Tensor:
        return self._ops.convolve(x, convolution.weight.squeeze(1), self._batch().positions, silu)

    def _short_convolution(self, module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        before, after, x = module.in_proj(hidden_states.squeeze(0)).chunk(3, dim=1)
        mixed = self._convolve(module.conv, before * x, silu=False)
        if module.conv.bias is not None:
            mixed = mixed + module.conv.bias
        return module.out_proj(after * mixed)[None]

    def _gated_delta_net(self, module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        x, size, norm = hidden_states.squeeze(0), module.head_k_dim, module.norm
        mixed = self._convolve(module.conv1d, module.in_proj_qkv(x), silu=True)
        qk, v = mixed.split_with_sizes([2 * module.key_dim, module.value_dim], 1)
        # To a length of 1, which is an RMS norm with other constants.
        unit = qk.new_full((size,), size**-0.5, dtype=torch.float32)
        q, k = (
            rms_norm(self._ops, qk.view(1, len(x), -1, size), unit, _KEY_EPS / size)
            .squeeze(0)
            .chunk(2, dim=1)
        )
        decay = -module.A_log.float().exp() * functional.softplus(
            module.in_proj_a(x).float() + module.dt_bias
        )
        v, gate = (each.unflatten(1, (-1, module.head_v_dim)) for each in (v, module.in_proj_z(x)))
        read = self._delta_rule(q, k, v, decay, module.in_proj_b(x).sigmoid(), self._batch())
        if norm.weight.requires_grad:
            gated = norm(read, gate)
        else:
            gated = rms_norm(self._ops, read[None], norm.weight, norm.variance_epsilon) * functional.silu(
                gate
            )
        return module.out_proj(gated.reshape(1, len(x), -1))
