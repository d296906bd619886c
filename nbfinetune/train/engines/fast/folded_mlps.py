"""The hand-written MLP, inside a family's own layers. It moves the weights, so none may be sharded."""

import copy
from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.projections import Buffers, Folded, can_fold

_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class _Found(NamedTuple):
    gate_up: list[nn.Module]
    down: list[nn.Module]
    gelu: bool


def _gated_mlp(module: Any) -> _Found | None:
    """If it has plain LoRA throughout. Some clamp, scale or drop values too, so it is tried."""
    children = dict(module.named_children())
    parts = next(([children[name] for name in names] for names in _NAMES if children.keys() >= {*names}), [])
    if not (parts and all(isinstance(part, LoraLayer) for part in parts)):
        return None
    has_more = len(list(module.parameters())) > sum(len(list(part.parameters())) for part in parts)
    if has_more or not (can_fold(parts[:2]) and can_fold(parts[2:])):
        return None
    x = torch.linspace(-5.5, 5.5, 256).pow(3).view(1, 4, 64)
    try:
        with torch.random.fork_rng([]):
            found = copy.deepcopy(
                module, dict(zip(map(id, parts), (nn.Identity(), nn.Softplus(), nn.Identity()), strict=True))
            )(x)
    except Exception:  # it takes more than a tensor, or counts on its sizes
        return None
    for gelu in (False, True):
        if isinstance(found, Tensor) and found.allclose(
            plain.activation(x, gelu) * nn.Softplus()(x), 1e-5, 1e-6
        ):
            return _Found(parts[:2], parts[2:], gelu)
    return None


class _Mlp:
    def __init__(self, found: _Found, buffers: Buffers) -> None:
        self.gate_up, self.down = Folded(found.gate_up, buffers), Folded(found.down, buffers)
        self.gelu, self.buffers = found.gelu, buffers
        # It makes autograd call our backward pass, also where the input needs no gradient.
        self._anchor = torch.empty(0, device=buffers.device, requires_grad=True)

    def blocks(self, way: int) -> list[Any]:
        return [block for each in (self.gate_up, self.down) for block in each.adapter_blocks()[way]]

    @cached_property
    def add_gradients(self) -> Callable[[], None]:
        return self.buffers.ops.copier(self.blocks(1), add=True)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.buffers.dtype).contiguous()
        return _Pass.apply(rows, self._anchor, self).unflatten(0, x.shape[:-1])


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, mlp: _Mlp) -> Tensor:
        y, term, saved = mlp.gate_up.mlp_forward(mlp.down, x, True, mlp.gelu)
        ctx.save_for_backward(*saved)
        ctx.mlp = mlp
        return torch.addmm(y, term.thin, term.b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        mlp = ctx.mlp
        x_grad = mlp.gate_up.mlp_backward(
            mlp.down, mlp.buffers.new(*grad.shape).copy_(grad), ctx.saved_tensors, mlp.gelu
        )
        mlp.add_gradients()
        return x_grad, None, None


class FoldedMlps:
    """They add to their adapters' `.grad` themselves."""

    def __init__(
        self, modules: list[nn.Module], ops: ModuleType, dtype: torch.dtype, device: torch.device
    ) -> None:
        found = {module: mlp for module in modules if (mlp := _gated_mlp(module))}
        self._ops, self.forwards = ops, dict[nn.Module, _Mlp]()
        if found:
            groups = [group for mlp in found.values() for group in (mlp.gate_up, mlp.down)]
            buffers = Buffers.for_groups(groups, ops, dtype, device)
            with torch.no_grad():
                self.forwards = {module: _Mlp(mlp, buffers) for module, mlp in found.items()}

    @cached_property
    def _copy_in(self) -> Callable[[], None]:
        return self._ops.copier(
            [block for mlp in self.forwards.values() for block in mlp.blocks(0)], add=False
        )

    @torch.no_grad()
    def take_adapters(self) -> None:
        """Call it whenever the parameters have changed."""
        if self.forwards:
            self._copy_in()
