"""The short causal convolution of Qwen3.5 and LFM2, over rows laid end to end, in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast import plain

_TOKENS, _COLUMNS = 16, 128  # a program's share; the quickest on an H200


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x, weight, positions, grad, out, tokens, stride,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, TRANSPOSED: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `grad`, it stores that times SiLU's slope. TRANSPOSED, it sends a gradient back along the taps."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for back in tl.static_range(TAPS):
        later = token + back if TRANSPOSED else token
        same_row = tl.load(positions + later, later < tokens, -1) >= back
        read = later if TRANSPOSED else token - back
        values = tl.load(x + read * stride + column, same_row & (column < WIDTH), 0.0)
        tap = tl.load(weight + column * TAPS + (TAPS - 1 - back), column < WIDTH, 0.0)
        total += values.to(tl.float32) * tap.to(tl.float32)
    place, inside = token * WIDTH + column, (token < tokens) & (column < WIDTH)
    if SILU:
        sigmoid = tl.sigmoid(total)
        if grad is None:
            total *= sigmoid
        else:
            total = tl.load(grad + place, inside) * sigmoid * (1 + total * (1 - sigmoid))
    tl.store(out + place, total, inside)


def _run(
    x: Tensor, weight: Tensor, positions: Tensor, grad: Tensor | None, silu: bool, transposed: bool = False
) -> Tensor:
    out, (tokens, width) = x.new_empty(x.shape), x.shape
    _convolve[(-(-tokens // _TOKENS), -(-width // _COLUMNS))](
        x, weight, positions, grad, out, tokens, x.stride(0),
        width, weight.shape[1], silu, transposed, _TOKENS, _COLUMNS,
    )  # fmt: skip
    return out


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor, silu: bool) -> Tensor:
        ctx.save_for_backward(x if silu else None, weight, positions)
        return _run(x, weight, positions, None, silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, positions), grad = ctx.saved_tensors, grad.contiguous()
        if x is not None:
            grad = _run(x, weight, positions, grad, silu=True)
        return _run(grad, weight, positions, None, silu=False, transposed=True), None, None, None


def convolve(x: Tensor, weight: Tensor, positions: Tensor, silu: bool) -> Tensor:
    if weight.requires_grad:
        return plain.convolve(x, weight, positions, silu)
    return _Convolve.apply(x, weight.contiguous(), positions, silu)
