"""What a layer does to each attention head, in one pass: an RMS norm, and a rotation or a gate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.plain import HeadSteps

_ELEMENTS = 2048  # a program's share


@triton.jit
def _share(rows, HEADS: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr, ROWS: tl.constexpr):
    """A row is one head of one token."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM_2)[None, :]
    return row.to(tl.int64), (row // HEADS).to(tl.int64), row % HEADS, column, (row < rows) & (column < DIM)


@triton.jit
def _factor(weight, column, DIM: tl.constexpr, OFFSET: tl.constexpr):
    if weight is None:
        return 1.0
    else:
        return tl.load(weight + column, column < DIM, 0.0).to(tl.float32) + OFFSET


@triton.jit
def _angles(cos, sin, place, column, inside, HALF: tl.constexpr):
    """For each column its cosine, its sine with a sign, its partner, and whether it is rotated at all."""
    rotated = inside & (column < 2 * HALF)
    cosine = tl.load(cos + place + column % HALF, rotated, 1.0).to(tl.float32)
    sine = tl.load(sin + place + column % HALF, rotated, 0.0).to(tl.float32)
    return cosine, tl.where(column < HALF, -sine, sine), (column + HALF) % (2 * HALF), rotated


@triton.jit(do_not_specialize=["rows"])
def _finish_heads(
    x, gate, weight, cos, sin, out, rows, stride, head_stride, gate_stride, angle_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr, ROWS: tl.constexpr,
    EPS: tl.constexpr, OFFSET: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    row, token, head, column, inside = _share(rows, HEADS, DIM, DIM_2, ROWS)
    x += token * stride + head * head_stride
    exact = tl.load(x + column, inside, 0.0).to(tl.float32)
    result = exact * _factor(weight, column, DIM, OFFSET)
    if cos is not None:
        cosine, sine, partner, rotated = _angles(cos, sin, token * angle_stride, column, inside, HALF)
        other = tl.load(x + partner, rotated, 0.0).to(tl.float32) * _factor(weight, partner, DIM, OFFSET)
        result = result * cosine + other * sine
    if EPS is not None:
        result *= tl.rsqrt(tl.sum(exact * exact, 1, keep_dims=True) / DIM + EPS)
    if gate is not None:
        opening = tl.load(gate + token * gate_stride + head * DIM + column, inside, 0.0).to(tl.float32)
        result *= opening * tl.sigmoid(opening)
    tl.store(out + row * DIM + column, result, inside)


@triton.jit(do_not_specialize=["rows"])
def _finish_heads_backward(
    grad, gate_grad, x, gate, weight, cos, sin, out, rows, stride, head_stride, gate_stride, angle_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr, ROWS: tl.constexpr,
    EPS: tl.constexpr, OFFSET: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    row, token, head, column, inside = _share(rows, HEADS, DIM, DIM_2, ROWS)
    result = tl.load(grad + row * DIM + column, inside, 0.0).to(tl.float32)
    if cos is not None:
        cosine, sine, partner, rotated = _angles(cos, sin, token * angle_stride, column, inside, HALF)
        result = result * cosine - tl.load(grad + row * DIM + partner, rotated, 0.0).to(tl.float32) * sine
    if EPS is not None:
        exact = tl.load(x + token * stride + head * head_stride + column, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(exact * exact, 1, keep_dims=True) / DIM + EPS)
        normed = exact * inverse
        result *= _factor(weight, column, DIM, OFFSET)
        if gate is not None:
            opening = tl.load(gate + token * gate_stride + head * DIM + column, inside, 0.0).to(tl.float32)
            sigmoid = tl.sigmoid(opening)
            slope = sigmoid * (1 + opening * (1 - sigmoid))
            tl.store(gate_grad + row * DIM + column, result * normed * slope, inside)
            result *= opening * sigmoid
        result = (result - normed * (tl.sum(result * normed, 1, keep_dims=True) / DIM)) * inverse
    tl.store(out + row * DIM + column, result, inside)


def _run(kernel: Any, grads: tuple, x: Tensor | None, gate: Tensor | None, steps: HeadSteps) -> Tensor:
    like = grads[0] if x is None else x
    (tokens, heads, dim), out = like.shape, like.new_empty(like.shape)
    padded = 1 << (dim - 1).bit_length()
    share = max(_ELEMENTS // padded, 1)
    cos, sin = steps.angles or (None, None)
    strides = *like.stride()[:2], 0 if gate is None else gate.stride(0), 0 if cos is None else cos.stride(0)
    kernel[(-(-tokens * heads // share),)](
        *grads, x, gate, steps.weight, cos, sin, out, tokens * heads, *strides,
        heads, dim, padded, share, steps.eps, steps.offset, 0 if cos is None else cos.shape[1],
    )  # fmt: skip
    return out


class _FinishHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, steps: HeadSteps) -> Tensor:
        ctx.save_for_backward(None if steps.eps is None else x, gate)
        ctx.steps = steps
        return _run(_finish_heads, (), x, gate, steps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, gate = ctx.saved_tensors
        gate_grad = None if gate is None else gate.new_empty(gate.shape)
        return (
            _run(_finish_heads_backward, (grad.contiguous(), gate_grad), x, gate, ctx.steps),
            gate_grad,
            None,
        )


def finish_heads(x: Tensor, steps: HeadSteps, gate: Tensor | None = None) -> Tensor:
    """A head's columns lie side by side, and so do the heads of `gate`."""
    if steps.weight is not None and steps.weight.requires_grad:
        return plain.finish_heads(x, steps, gate)
    return _FinishHeads.apply(x, gate, steps)
