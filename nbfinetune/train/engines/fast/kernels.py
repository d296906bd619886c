"""The operations of plain.py as Triton kernels, each one pass over its tensors.

None is specialised on the number of tokens, so each is compiled once for a model, in about a second.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast.attention_kernels import attention, attention_backward, takes_head
from nbfinetune.train.engines.fast.convolution_kernels import convolve
from nbfinetune.train.engines.fast.delta_kernels import delta_rule
from nbfinetune.train.engines.fast.expert_kernels import gate_experts, gate_experts_backward, sum_experts
from nbfinetune.train.engines.fast.head_kernels import finish_heads
from nbfinetune.train.engines.fast.plain import FP8_LARGEST, Term
from nbfinetune.train.engines.fast.swiglu_kernels import (
    swiglu,
    swiglu_backward,
    swiglu_backward_with_adapters,
    swiglu_with_adapters,
)
from nbfinetune.train.engines.fast.term_kernels import LARGEST_RANK, add, add_and_rotate_whole_heads
from nbfinetune.train.engines.fast.token_kernels import (
    add_and_norm,
    add_and_swiglu,
    few_token_product,
    finish_qkv,
)

__all__ = [
    "add",
    "add_and_norm",
    "add_and_swiglu",
    "attention",
    "attention_backward",
    "convolve",
    "delta_rule",
    "few_token_product",
    "finish_heads",
    "finish_qkv",
    "gate_experts",
    "gate_experts_backward",
    "sum_experts",
    "swiglu",
    "swiglu_backward",
    "swiglu_backward_with_adapters",
    "swiglu_with_adapters",
    "takes_head",
]


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _warps(elements: int) -> int:
    return min(max(elements // 1024, 1), 8)


@triton.jit
def _groups(GROUPS: tl.constexpr, WIDTH: tl.constexpr, GROUPS_2: tl.constexpr, WIDTH_2: tl.constexpr):
    group, column = tl.arange(0, GROUPS_2)[:, None], tl.arange(0, WIDTH_2)[None, :]
    return group, column, group * WIDTH + column, (group < GROUPS) & (column < WIDTH)


@triton.jit
def _norm(
    x, weight, scale, out, x_stride, out_stride, eps, OFFSET: tl.constexpr,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, GROUPS_2: tl.constexpr, WIDTH_2: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group, column, place, inside = _groups(GROUPS, WIDTH, GROUPS_2, WIDTH_2)
    exact = tl.load(x + token * x_stride + place, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(exact * exact, 1, keep_dims=True) / WIDTH + eps)
    tl.store(scale + token * GROUPS + group, inverse, group < GROUPS)
    factor = tl.load(weight + column, column < WIDTH).to(tl.float32) + OFFSET
    tl.store(out + token * out_stride + place, exact * inverse * factor, inside)


def _group_sizes(x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    width = weight.shape[0]
    return x.shape[1] // width, width, _padded(x.shape[1] // width), _padded(width)


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, offset: float = 0.0) -> Tensor:
    sizes, tokens = _group_sizes(x, weight), x.shape[0]
    scale = x.new_empty((tokens, sizes[0], 1), dtype=torch.float32)
    _norm[(tokens,)](
        x,
        weight,
        scale,
        out,
        x.stride(0),
        out.stride(0),
        eps,
        offset,
        *sizes,
        num_warps=_warps(sizes[2] * sizes[3]),
    )
    return scale


@triton.jit
def _norm_backward(
    grad, x, scale, weight, residual, out, grad_stride, x_stride, residual_stride, out_stride,
    OFFSET: tl.constexpr,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, GROUPS_2: tl.constexpr, WIDTH_2: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group, column, place, inside = _groups(GROUPS, WIDTH, GROUPS_2, WIDTH_2)
    inverse = tl.load(scale + token * GROUPS + group, group < GROUPS, 0.0)
    normed = tl.load(x + token * x_stride + place, inside, 0.0) * inverse
    weighted = tl.load(grad + token * grad_stride + place, inside, 0.0).to(tl.float32)
    weighted *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    result = (weighted - normed * (tl.sum(weighted * normed, 1, keep_dims=True) / WIDTH)) * inverse
    if residual is not None:
        result += tl.load(residual + token * residual_stride + place, inside, 0.0)
    tl.store(out + token * out_stride + place, result, inside)


def norm_backward(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    out: Tensor,
    offset: float = 0.0,
) -> None:
    sizes = _group_sizes(grad, weight)
    strides = grad.stride(0), x.stride(0), 0 if residual is None else residual.stride(0), out.stride(0)
    _norm_backward[(grad.shape[0],)](
        grad, x, scale, weight, residual, out, *strides, offset, *sizes, num_warps=_warps(sizes[2] * sizes[3])
    )


@triton.jit
def _rotate(
    heads, cos, sin, stride, sign, HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_2: tl.constexpr, HALF_2: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column, _, inside = _groups(HEADS, HALF, HEADS_2, HALF_2)
    cosine = tl.load(cos + token * 2 * HALF + column, column < HALF)
    sine = tl.load(sin + token * 2 * HALF + column, column < HALF) * sign
    place = heads + token * stride + head * HEAD_DIM + column
    first, second = tl.load(place, inside), tl.load(place + HALF, inside)
    tl.store(place, first * cosine - second * sine, inside)
    tl.store(place + HALF, second * cosine + first * sine, inside)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, head_dim: int, backward: bool) -> None:
    count, half = heads.shape[1] // head_dim, cos.shape[1] // 2
    sizes = head_dim, count, half, _padded(count), _padded(half)
    _rotate[(heads.shape[0],)](heads, cos, sin, heads.stride(0), -1.0 if backward else 1.0, *sizes)


def add_and_rotate(
    qkv: Tensor, term: Term | None, cos: Tensor, sin: Tensor, head_dim: int, qk_width: int
) -> None:
    if term is not None and term.rank <= LARGEST_RANK and cos.shape[1] == head_dim:
        add_and_rotate_whole_heads(qkv, term, cos, sin, qk_width)
    else:
        rotate(add(qkv, term)[:, :qk_width], cos, sin, head_dim, False)


@triton.jit
def _final(logits, scale, cap):
    exact = logits.to(tl.float32) * scale
    if cap is not None:
        exact = cap * (1 - 2 / (tl.exp(exact * (2 / cap)) + 1))  # tanh
    return exact


@triton.jit
def _cross_entropy(
    logits, targets, losses, weight, scale, cap, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * VOCAB_SIZE, tl.load(targets + token)
    chosen = _final(tl.load(row + target), scale, cap)
    top, total = -float("inf"), 0.0
    for start in range(0, VOCAB_SIZE, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = _final(tl.load(row + column, column < VOCAB_SIZE, 0.0), scale, cap)
        values = tl.where(column < VOCAB_SIZE, values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    log_total = top + tl.log(total)
    tl.store(losses + token, log_total - chosen)
    tl.debug_barrier()  # every thread has read the target's logit before any writes over it
    for start in range(0, VOCAB_SIZE, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = _final(tl.load(row + column, column < VOCAB_SIZE, 0.0), scale, cap)
        chance = tl.exp(values - log_total)
        grad = tl.where(column == target, chance - 1, chance) * (weight * scale)
        if cap is not None:
            grad *= 1 - values * values * (1 / (cap * cap))
        tl.store(row + column, grad, column < VOCAB_SIZE)


def cross_entropy(
    logits: Tensor, targets: Tensor, weight: float, scale: float = 1.0, cap: float | None = None
) -> Tensor:
    tokens, vocab_size = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    _cross_entropy[(tokens,)](logits, targets, losses, weight, scale, cap, vocab_size, 8192, num_warps=16)
    return losses


@triton.jit
def _to_fp8(x, out, scales, stride, WIDTH: tl.constexpr, WIDTH_2: tl.constexpr, LARGEST: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH_2)
    exact = tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(exact)), 1e-20) / LARGEST
    tl.store(scales + row, scale)
    tl.store(out + row * WIDTH + column, (exact * (1 / scale)).to(tl.float8e4nv), column < WIDTH)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((rows, 1), dtype=torch.float32)
    warps = min(max(_padded(width) // 1024, 1), 16)
    _to_fp8[(rows,)](x, out, scales, x.stride(0), width, _padded(width), FP8_LARGEST, num_warps=warps)
    return out, scales


def fp8_product(x: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], out: Tensor) -> Tensor:
    # The public scaled_mm cannot write into `out`.
    return torch._scaled_mm(
        x[0], weight[0].T, x[1], weight[1].T, out_dtype=out.dtype, use_fast_accum=True, out=out
    )


@triton.jit
def _dequantize(
    packed, code, scales, scale_code, outer_scales, offset, out, out_stride, columns, BLOCK: tl.constexpr
):
    """Two weights a byte, a scale for 64 weights, itself a byte, and a scale for 256 of those."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside, number = block * 64 < columns, row * (columns // 64) + block
    scale = tl.load(scale_code + tl.load(scales + number, inside, 0).to(tl.int32))
    scale = scale * tl.load(outer_scales + number // 256, inside, 0.0) + tl.load(offset)
    pairs = tl.load(packed + number * 32 + tl.arange(0, 32)[None, :], inside, 0).to(tl.int32)
    values = tl.interleave(tl.load(code + (pairs >> 4)), tl.load(code + (pairs & 15))) * scale
    tl.store(out + row * out_stride + block * 64 + tl.arange(0, 64)[None, :], values, inside)


def dequantize(weight: Any, out: Tensor) -> None:
    state, (rows, columns) = weight.quant_state, out.shape
    scales = state.absmax, state.state2.code, state.state2.absmax, state.offset
    _dequantize[(rows, -(-columns // 4096))](
        weight.data, state.code, *scales, out, out.stride(0), columns, 64
    )


@triton.jit
def _copy(table, factors, sources, targets, ADD: tl.constexpr, BLOCK: tl.constexpr):
    entry = table + tl.program_id(0) * 6
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.load(entry + 1).to(tl.int32)
    inside, row, column = index < tl.load(entry), index // columns, index % columns
    values = tl.load(sources + tl.load(entry + 2) + row * tl.load(entry + 3) + column, inside).to(tl.float32)
    values *= tl.load(factors + tl.program_id(0))
    target = targets + tl.load(entry + 4) + row * tl.load(entry + 5) + column
    if ADD:
        values += tl.load(target, inside)
    tl.store(target, values, inside)


def copier(blocks: list[tuple[Tensor, Tensor, float]], add: bool) -> Callable[[], None]:
    """One launch for hundreds of blocks, which are addressed from the first."""
    first_source, first_target, _ = blocks[0]

    def where(block: Tensor, first: Tensor) -> tuple[int, int]:
        assert block.dtype == first.dtype and (block.stride(1) == 1 or block.shape[1] == 1)
        return (block.data_ptr() - first.data_ptr()) // first.element_size(), block.stride(0)

    entries = [
        (s.numel(), s.shape[1], *where(s, first_source), *where(t, first_target)) for s, t, _ in blocks
    ]
    table = torch.tensor(entries, device=first_source.device)
    factors = torch.tensor([float(factor) for _, _, factor in blocks], device=first_source.device)
    grid = (len(blocks), -(-max(entry[0] for entry in entries) // 4096))

    def copy() -> None:
        _copy[grid](table, factors, blocks[0][0], blocks[0][1], add, 4096, num_warps=8)

    return copy
