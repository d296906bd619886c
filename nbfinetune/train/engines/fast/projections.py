"""Linear layers that share an input (Q, K and V; gate and up), run as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from nbfinetune.train.engines.fast.plain import MlpAdapters, Term

Blocks = list[tuple[Tensor, Tensor, float]]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _stride(width: int) -> int:
    """Rows start on whole cache lines, which the GPU's matrix units need for their full speed."""
    return _round_up(width, 64)


@dataclass(frozen=True)
class Buffers:
    """What every part of the step works with."""

    ops: ModuleType
    """plain.py, or kernels.py."""
    dtype: torch.dtype
    device: torch.device
    spare: int
    """Columns left free after each activation or gradient, for the adapters' own."""
    unpacked: Tensor
    """Room for the largest matrix of 4-bit weights. Each is unpacked there for each product."""
    fp8: bool = False
    """Whether, in training, the frozen weights' products are made in 8 bits."""

    @classmethod
    def for_groups(
        cls,
        groups: list[list[nn.Module]],
        ops: ModuleType,
        dtype: torch.dtype,
        device: torch.device,
        fp8: bool,
    ) -> Self:
        spare, room = max(map(_joint_rank, groups)), 0
        for group in groups:
            if _is_4bit(group[0]):
                rows = sum(_base(module).out_features for module in group) + spare
                room = max(room, rows * _stride(_base(group[0]).in_features))
        return cls(ops, dtype, device, spare, torch.empty(room, dtype=dtype, device=device), fp8)

    def new(self, tokens: int, width: int) -> Tensor:
        whole = self.unpacked.new_empty((tokens, _stride(width + self.spare)))
        if self.device.type == "cpu" and self.dtype != torch.float32:
            # With AMX, oneDNN reads past a row's end and multiplies that by zero. It must not be NaN.
            whole[:, width:] = 0
        return whole.narrow(1, 0, width)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """A new tensor that has them side by side."""
        tokens, width = len(parts[0]), sum(part.shape[1] for part in parts)
        make = self.unpacked.new_zeros if self.device.type == "cpu" else self.unpacked.new_empty
        spare = make((tokens, _stride(width + self.spare) - width))
        return torch.cat([*parts, spare], 1).narrow(1, 0, width)


def _base(module: nn.Module) -> Any:
    return module.get_base_layer() if isinstance(module, LoraLayer) else module


def _is_4bit(module: nn.Module) -> bool:
    return getattr(_base(module).weight, "quant_state", None) is not None


def _joint_rank(modules: list[nn.Module]) -> int:
    return _round_up(sum(module.r["default"] for module in modules if isinstance(module, LoraLayer)), 16)


def _can_fold(module: nn.Module) -> bool:
    base = _base(module)
    if not isinstance(base, nn.Linear) or any(parameter.requires_grad for parameter in base.parameters()):
        return False
    if _is_4bit(module) and base.in_features % 64:  # a block of 64 weights would span two rows
        return False
    return not isinstance(module, LoraLayer) or not (
        module.lora_variant
        or module.lora_bias["default"]
        or isinstance(module.lora_dropout["default"], nn.Dropout)
    )


def can_fold(modules: list[nn.Module]) -> bool:
    return all(map(_can_fold, modules)) and len({(_is_4bit(m), _base(m).bias is None) for m in modules}) == 1


def projection(modules: list[nn.Module], buffers: Buffers) -> Any:
    return Folded(modules, buffers) if can_fold(modules) else Stock(modules, buffers)


class Folded:
    """Frozen weights W with plain LoRA adapters A and B, as one large product each way.

        forward:   y = xW' + (xA') sB'
        backward: dx = [dy  dy sB] [W; A]

    The thin product dy sB goes into the spare columns of dy, so its term needs no pass of its own over dx.

    The forward term could be folded in likewise, and would be more exact. But PEFT adds it to an xW' that
    is already rounded, which in bf16 swallows a young adapter's term. Folded in, the first losses fall up
    to 6% below those of the other engines, and below those of the saved adapter. So `forward` hands the
    term on, to the kernel that reads y next.
    """

    scratch_bytes = 0

    def __init__(self, modules: list[nn.Module], buffers: Buffers) -> None:
        self._buffers, self._modules = buffers, modules
        bases = [_base(module) for module in modules]
        self.widths = [base.out_features for base in bases]
        self._in, self._out, self._rank = bases[0].in_features, sum(self.widths), _joint_rank(modules)
        self._bias = (
            None if bases[0].bias is None else torch.cat([base.bias for base in bases]).to(buffers.dtype)
        )
        self._a_grad = buffers.unpacked.new_empty((self._rank, self._in))
        self._b_grad = buffers.unpacked.new_empty((self._out, self._rank))
        self.adapter_gradients = self._a_grad, self._b_grad
        """Of the latest backward pass alone."""
        shape = self._out + self._rank, self._in
        packed = _is_4bit(modules[0])
        stride = _stride(self._in)
        room = buffers.unpacked if packed else buffers.unpacked.new_empty(shape[0] * stride)
        self._tall = room.as_strided(shape, (stride, 1))
        weights = list(
            zip((base.weight for base in bases), self._tall[: self._out].split(self.widths), strict=True)
        )
        self._a_place, self._b = self._tall[self._out :], torch.zeros_like(self._b_grad)
        if packed:
            self._packed, self._a = weights, torch.zeros_like(self._a_grad)
        else:
            self._packed, self._a = [], self._a_place.zero_()
            for weight, rows in weights:
                weight.data = rows.copy_(weight)  # the model's own weights now live here
        self._w_t, self._a_t = self._tall[: self._out].T, self._a.T
        # An 8-bit product sums along the rows of both matrices, so each way has its own copy.
        can_be_fp8 = buffers.fp8 and not (packed or self._in % 16 or self._out % 16)
        self._fp8 = (
            [buffers.ops.to_fp8(w.contiguous()) for w in (self._w_t.T, self._w_t)] if can_be_fp8 else []
        )

    def adapter_blocks(self) -> tuple[Blocks, Blocks]:
        """What to copy from the adapters' parameters before a step, and to their gradients after a pass."""
        inward: Blocks = []
        outward: Blocks = []
        row = rank = 0
        for module, width in zip(self._modules, self.widths, strict=True):
            if isinstance(module, LoraLayer):
                a, b, scale = (
                    module.lora_A["default"].weight,
                    module.lora_B["default"].weight,
                    module.scaling["default"],
                )
                ranks, rows = slice(rank, rank + len(a)), slice(row, row + width)
                inward += [(a.data, self._a[ranks], 1.0), (b.data, self._b[rows, ranks], scale)]
                outward += [(self._a_grad[ranks], a.grad, 1.0), (self._b_grad[rows, ranks], b.grad, scale)]
                rank += len(a)
            row += width
        return inward, outward

    def _unpack(self) -> None:
        for weight, rows in self._packed:
            self._buffers.ops.dequantize(weight, rows)

    def _unpack_with_adapters(self) -> None:
        if self._packed:
            self._unpack()
            self._a_place.copy_(self._a)

    def _product(self, x: Tensor, dense: bool) -> Tensor:
        self._unpack()
        ops, shape = self._buffers.ops, (x.shape[0], self._out)
        y = x.new_empty(shape) if dense else self._buffers.new(*shape)
        if self._fp8 and self._modules[0].training:  # an evaluation is of the model that will be exported
            ops.fp8_product(ops.to_fp8(x), self._fp8[0], y)
            return y if self._bias is None else y.add_(self._bias)
        if self._bias is None:
            return torch.mm(x, self._w_t, out=y)
        return torch.addmm(self._bias, x, self._w_t, out=y)

    def forward(
        self, x: Tensor, need_output: bool = True, dense: bool = False
    ) -> tuple[Any, Term | None, Any]:
        """Returns y less the adapters' term, that term, and what `backward` needs.

        A `dense` y has no spare columns.
        """
        term = Term(x @ self._a_t, self._b) if self._rank else None
        return self._product(x, dense) if need_output else None, term, (x, term and term.thin)

    def in_one_product(self, x: Tensor, in_parts: bool = False) -> tuple[Tensor, Term | None]:
        """For generating: y less the adapters' term, and that term."""
        self._unpack_with_adapters()
        both = self._buffers.ops.few_token_product(x, self._tall, in_parts and self._bias is None)
        y, thin = both.split_with_sizes([self._out, self._rank], -1)
        return y if self._bias is None else y.add_(self._bias), Term(thin, self._b) if self._rank else None

    def mlp_forward(
        self, down: Self, x: Tensor, need_output: bool, gelu: bool = False, dense: bool = False
    ) -> tuple[Any, Term, Any]:
        """For gate and up: the whole MLP. `mlp_backward` makes SwiGLU's result again, so it is not kept."""
        gated, term, saved = self.forward(x)
        active = self._buffers.new(x.shape[0], down._in)
        down_thin = self._buffers.ops.swiglu_with_adapters(gated, term, down._a, active, gelu)
        y = down._product(active, dense) if need_output else None
        return y, Term(down_thin, down._b), (gated, *saved, down_thin)

    def _thin_part(self, grad: Tensor) -> Tensor:
        return grad.as_strided((grad.shape[0], self._rank), grad.stride(), self._out)

    def _through_b(self, grad: Tensor, thin: Tensor) -> Tensor:
        torch.mm(grad.T, thin, out=self._b_grad)
        return torch.mm(grad, self._b, out=self._thin_part(grad))

    def _input_gradient(self, grad: Tensor) -> Tensor:
        if self._fp8:
            ops = self._buffers.ops
            x_grad = ops.fp8_product(ops.to_fp8(grad), self._fp8[1], grad.new_empty((len(grad), self._in)))
            return x_grad.addmm_(self._thin_part(grad), self._a) if self._rank else x_grad
        self._unpack_with_adapters()
        return torch.mm(grad.as_strided((grad.shape[0], len(self._tall)), grad.stride()), self._tall)

    def backward(self, grad: Tensor, saved: Any, need_input: bool = True) -> Any:
        x, thin = saved
        if self._rank:
            torch.mm(self._through_b(grad, thin).T, x, out=self._a_grad)
        return self._input_gradient(grad) if need_input else None

    @property
    def has_adapter(self) -> bool:
        return self._rank > 0

    def mlp_backward(self, down: Self, grad: Tensor, saved: Any, gelu: bool = False) -> Tensor:
        """It reads SwiGLU's tensors once."""
        gated, x, thin, down_thin = saved
        thin_grad, down_thin_grad = self._thin_part(gated), down._through_b(grad, down_thin)
        adapters = MlpAdapters(thin, self._b, down_thin_grad, thin_grad, self._b_grad, down._a_grad)
        self._buffers.ops.swiglu_backward_with_adapters(down._input_gradient(grad), gated, adapters, gelu)
        torch.mm(thin_grad.T, x, out=self._a_grad)
        return self._input_gradient(gated)


class Stock:
    """The modules' own forward, under autograd: for weights that are trained, DoRA, and LoRA dropout."""

    has_adapter = False  # none that the step handles itself
    adapter_gradients = ()

    def __init__(self, modules: list[nn.Module], buffers: Buffers) -> None:
        self._buffers, self._modules = buffers, modules
        # A 16-bit gradient and its fp32 copy, or DoRA's whole adapted weight.
        self.scratch_bytes = (
            max(_base(module).in_features * _base(module).out_features for module in modules) * 8
        )

    def adapter_blocks(self) -> tuple[Blocks, Blocks]:
        return [], []

    def forward(self, x: Tensor, need_output: bool = True) -> tuple[Any, None, Any]:
        buffers, leaf = self._buffers, x.detach().requires_grad_()
        with (
            torch.enable_grad(),
            torch.autocast(buffers.device.type, buffers.dtype, enabled=buffers.dtype != torch.float32),
        ):
            outputs = [module(leaf) for module in self._modules]
        widths = [output.shape[1] for output in outputs]
        y = buffers.new(x.shape[0], sum(widths))
        for columns, output in zip(y.split(widths, dim=1), outputs, strict=True):
            columns.copy_(output)
        # The edges, not the outputs, so that the outputs' memory is free again.
        edges = [torch.autograd.graph.get_gradient_edge(output) for output in outputs]
        return y, None, (leaf, edges, widths)

    def backward(self, grad: Tensor, saved: Any, need_input: bool = True) -> Any:
        leaf, edges, widths = saved
        torch.autograd.backward(edges, grad.split(widths, dim=1))
        return leaf.grad
