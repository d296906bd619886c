"""The hand-written projections and MLP, inside a family's own layers.

They move the weights, so none may be sharded.
"""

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


def is_plain_lora(module: nn.Module) -> bool:
    return (
        isinstance(module, LoraLayer)
        and isinstance(module.get_base_layer(), nn.Linear)
        and module.active_adapters == list(module.lora_A) == ["default"]
        and not (module.lora_variant or module.lora_bias["default"])
    )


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


class _Block:
    """Some projections under autograd. They add to their adapters' `.grad` themselves."""

    def __init__(self, groups: list[list[nn.Module]], buffers: Buffers) -> None:
        self.projections, self.buffers = [Folded(group, buffers) for group in groups], buffers
        # It makes autograd call our backward pass, also where the input needs no gradient.
        self._anchor = torch.empty(0, device=buffers.device, requires_grad=True)

    def blocks(self, way: int) -> list[Any]:
        return [block for each in self.projections for block in each.adapter_blocks()[way]]

    @cached_property
    def add_gradients(self) -> Callable[[], None]:
        return self.buffers.ops.copier(blocks, add=True) if (blocks := self.blocks(1)) else lambda: None

    def _apply(self, function: Any, x: Tensor) -> Any:
        # On a GPU autocast would turn sums into fp32.
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return function.apply(x.to(self.buffers.dtype).contiguous(), self._anchor, self)


class _Mlp(_Block):
    def __init__(self, found: _Found, buffers: Buffers) -> None:
        super().__init__([found.gate_up, found.down], buffers)
        self.gelu = found.gelu

    def __call__(self, x: Tensor) -> Tensor:
        return self._apply(_ThroughMlp, x.flatten(0, -2)).unflatten(0, x.shape[:-1])


class _ThroughMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, mlp: _Mlp) -> Tensor:
        gate_up, down = mlp.projections
        y, term, saved = gate_up.mlp_forward(down, x, True, mlp.gelu, dense=True)
        ctx.save_for_backward(*saved)
        ctx.mlp = mlp
        return mlp.buffers.ops.add(y, term)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        mlp = ctx.mlp
        gate_up, down = mlp.projections
        x_grad = gate_up.mlp_backward(down, mlp.buffers.joined([grad]), ctx.saved_tensors, mlp.gelu)
        mlp.add_gradients()
        return x_grad, None, None


class _Group(_Block):
    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each module's result, for (tokens, width)."""
        return self._apply(_ThroughGroup, x)


class _ThroughGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, group: _Group) -> tuple[Tensor, ...]:
        (projection,), ctx.group = group.projections, group
        y, term, saved = projection.forward(x, dense=True)
        ctx.save_for_backward(*saved if term else (None, None))
        group.buffers.ops.add(y, term)
        return y.split_with_sizes(projection.widths, 1) if len(projection.widths) > 1 else (y,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        group = ctx.group
        x_grad = group.projections[0].backward(
            group.buffers.joined(grads), ctx.saved_tensors, ctx.needs_input_grad[0]
        )
        group.add_gradients()
        return x_grad, None, None


class FoldedModules:
    def __init__(
        self,
        modules: list[nn.Module],
        sharing: list[list[nn.Module]],
        ops: ModuleType,
        dtype: torch.dtype,
        device: torch.device,
        fp8: bool,
    ) -> None:
        """`sharing` are linear layers that get the same input. Any other with an adapter is folded alone."""
        mlps = {module: mlp for module in modules if (mlp := _gated_mlp(module))}
        in_mlps = [group for mlp in mlps.values() for group in (mlp.gate_up, mlp.down)]
        groups = [group for group in sharing if modules and can_fold(group)]
        taken = {module for group in (*in_mlps, *groups) for module in group}
        adapted = (module for module in modules if isinstance(module, LoraLayer) and module not in taken)
        groups += [[module] for module in adapted if is_plain_lora(module) and can_fold([module])]
        self._ops, self.mlps, self.groups = (
            ops,
            dict[nn.Module, _Mlp](),
            dict[tuple[nn.Module, ...], _Group](),
        )
        if in_mlps or groups:
            buffers = Buffers.for_groups(in_mlps + groups, ops, dtype, device, fp8)
            with torch.no_grad():
                self.mlps = {module: _Mlp(mlp, buffers) for module, mlp in mlps.items()}
                self.groups = {tuple(group): _Group([group], buffers) for group in groups}

    def together(self, modules: list[nn.Module]) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """A function that gives each one's result, for an input of (tokens, width)."""
        return self.groups.get(tuple(modules)) or (lambda x: tuple(module(x) for module in modules))

    @cached_property
    def _copy_in(self) -> Callable[[], None] | None:
        blocks = [block for each in (*self.mlps.values(), *self.groups.values()) for block in each.blocks(0)]
        return self._ops.copier(blocks, add=False) if blocks else None

    @torch.no_grad()
    def take_adapters(self) -> None:
        """Call it whenever the parameters have changed."""
        if self._copy_in:
            self._copy_in()
