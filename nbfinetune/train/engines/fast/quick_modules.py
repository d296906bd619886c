"""Quicker forward passes for the modules that most families share. They read the modules' own weights.

prepare/packing_check.py holds them to the model's own, before the engine is chosen.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.delta_check import delta_rule_error
from nbfinetune.train.engines.fast.experts import gating_of, run_experts
from nbfinetune.train.engines.fast.folded_modules import FoldedModules, is_plain_lora
from nbfinetune.train.engines.fast.norms import norm_of, rms_norm, weight_of
from nbfinetune.train.engines.fast.plain import HeadSteps
from nbfinetune.train.engines.fast.quick_attention import ATTENTIONS, PROJECTIONS, QuickAttention

_DELTA_NETS = "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"
_DELTA_PROJECTIONS = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
_DELTA_TOLERANCE = 0.05
_KEY_EPS = 1e-6  # of the delta rule's queries and keys, which Transformers has in no config


def _sharing(module: nn.Module) -> list[nn.Module]:
    """Its linear layers that get the same input, if we have a forward pass for it."""
    kind, children = type(module).__name__, dict(module.named_children())
    names = _DELTA_PROJECTIONS if kind in _DELTA_NETS else PROJECTIONS if kind in ATTENTIONS else ()
    return [children[name] for name in names if name in children and "forward" not in vars(module)]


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
        self,
        modules: list[nn.Module],
        ops: ModuleType,
        batch: Callable[[], PackedBatch],
        fold: Callable[[list[list[nn.Module]]], FoldedModules],
    ) -> None:
        """`batch` gives the rows that are being run. `fold` gets the linear layers that share an input."""
        self._ops, self._batch, self._delta_rule = ops, batch, ops.delta_rule
        self.folded = fold([group for module in modules if (group := _sharing(module))])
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

    def _forward_for(self, module: nn.Module) -> Callable[..., Any] | None:
        if "forward" in vars(module):  # something else has replaced it
            return None
        if module in self.folded.mlps:
            return self._mlp
        if (module,) in self.folded.groups:
            return self._linear
        if (norm := norm_of(module)) and weight_of(module) is not None:
            return partial(self._norm, *norm)
        if is_plain_lora(module):
            return _lora
        if hasattr(self._ops, "gate_experts") and (gating := gating_of(module)):
            return partial(run_experts, self._ops, gating)
        if type(module).__name__ in ATTENTIONS:
            return QuickAttention(module, self._ops, self.folded.together(_sharing(module)))
        if type(module).__name__ in _DELTA_NETS:
            return partial(self._gated_delta_net, self.folded.together(_sharing(module)))
        return self._short_convolution if type(module).__name__ == "Lfm2ShortConv" else None

    def _norm(self, eps: float, offset: float, module: Any, x: Tensor, *more: Any, **named: Any) -> Tensor:
        if more or named:  # a gate, or a residual
            return type(module).forward(module, x, *more, **named)
        return rms_norm(self._ops, x, module.weight, eps, offset)

    def _mlp(self, module: Any, x: Tensor, *more: Any, **named: Any) -> Tensor:
        return (
            type(module).forward(module, x, *more, **named) if more or named else self.folded.mlps[module](x)
        )

    def _linear(self, module: Any, x: Tensor) -> Tensor:
        return self.folded.groups[module,](x.flatten(0, -2))[0].unflatten(0, x.shape[:-1])

    def _convolve(self, convolution: Any, x: Tensor, silu: bool) -> Tensor:
        return self._ops.convolve(x, convolution.weight.squeeze(1), self._batch().positions, silu)

    def _short_convolution(self, module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        before, after, x = module.in_proj(hidden_states.squeeze(0)).chunk(3, dim=1)
        mixed = self._convolve(module.conv, before * x, silu=False)
        if module.conv.bias is not None:
            mixed = mixed + module.conv.bias
        return module.out_proj(after * mixed)[None]

    def _gated_delta_net(
        self, project: Callable, module: Any, hidden_states: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        size, norm = module.head_k_dim, module.norm
        mixed, gate, beta, decay = project(hidden_states.squeeze(0))
        qk, v = self._convolve(module.conv1d, mixed, silu=True).split_with_sizes(
            [2 * module.key_dim, module.value_dim], 1
        )
        # To a length of 1, which is an RMS norm with other constants.
        to_unit = HeadSteps(qk.new_full((size,), size**-0.5, dtype=torch.float32), _KEY_EPS / size)
        qk = self._ops.finish_heads(qk.unflatten(1, (-1, size)), to_unit)
        decay = -module.A_log.float().exp() * functional.softplus(decay.float() + module.dt_bias)
        v, gate = (each.unflatten(1, (-1, module.head_v_dim)) for each in (v, gate))
        read = self._delta_rule(qk, v, decay, beta.sigmoid(), self._batch())
        if norm.weight.requires_grad:
            gated = norm(read, gate)
        else:
            gated = self._ops.finish_heads(read, HeadSteps(norm.weight, norm.variance_epsilon), gate)
        return module.out_proj(gated.reshape(1, len(gated), -1))
