"""A layer's kernels for generating: its products, and one kernel between each product and the next.

With one token a row a kernel takes microseconds, so each starts early: see `slot_kernels.take_turn`.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.inference.slot_kernels import early_launch, take_turn
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.attention_kernels import is_hopper
from nbfinetune.train.engines.fast.plain import HeadSizes, Term
from nbfinetune.train.engines.fast.swiglu_kernels import opening

_TOKENS, _COLUMNS = 16, 64  # a program's share, between the products
_ROWS = 64  # of the weights, in a program of a product
_MOST_TOKENS, _MOST_PARTS = 64, 4


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x, weights, y, tokens, x_stride, stride, OUT: tl.constexpr, IN: tl.constexpr, OWN: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, TURN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program has OWN rows of the weights, and one part of their columns."""
    token, within = tl.arange(0, TOKENS)[None, :], tl.arange(0, ROWS)[:, None]
    row, span = tl.program_id(0) * OWN + within, tl.cdiv(IN, TURN * PARTS) * TURN
    inside, first = (within < OWN) & (row < OUT), tl.program_id(1) * span
    result = tl.zeros([ROWS, TOKENS], tl.float32)
    take_turn(EARLY)
    for start in range(first, tl.minimum(first + span, IN), TURN):
        column = start + tl.arange(0, TURN)
        own = tl.load(weights + row * stride + column[None, :], inside, 0.0)
        result = tl.dot(own, tl.load(x + token * x_stride + column[:, None], token < tokens, 0.0), result)
    tl.store(y + (tl.program_id(1) * tokens + token) * OUT + row, result, inside & (token < tokens))


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if is_hopper(device) else 0


def _pipeline(tokens: int, width: int, waves: int, parts: int) -> tuple[int, int]:
    """The columns of a tile, and how many tiles are on their way: the quickest that were tried on an H200."""
    if waves > 1:
        return (128, 3) if tokens <= 32 else (64, 4)
    if tokens <= 16 and width % 256 == 0:
        return 256, 4 if parts > 1 else 3
    return 128, 5


def few_token_product(x: Tensor, weights: Tensor, in_parts: bool) -> Tensor:
    """Every multiprocessor reads as many weights."""
    (tokens, width), rows, processors = x.shape, len(weights), _processors(x.device)
    if not processors or tokens > _MOST_TOKENS or width % 128:
        return plain.few_token_product(x, weights, in_parts)
    tiles, early = -(-rows // _ROWS), early_launch(x.device)
    parts, waves = min(max(processors // tiles, 1), _MOST_PARTS) if in_parts else 1, -(-tiles // processors)
    own = min(-(-rows // (waves * processors // parts)), _ROWS)
    y = x.new_empty((parts, tokens, rows), dtype=torch.float32) if parts > 1 else x.new_empty((tokens, rows))
    tokens_2 = max(triton.next_power_of_2(tokens), 16)
    turn, stages = _pipeline(tokens_2, width, waves, parts)
    _product[(-(-rows // own), parts)](
        x, weights, y, tokens, x.stride(0), weights.stride(0), rows, width, own, parts, _ROWS,
        tokens_2, turn, bool(early), num_stages=stages, **early,
    )  # fmt: skip
    return y


def _of(term: Term | None) -> tuple[Tensor | None, Tensor | None, int]:
    return (None, None, 0) if term is None else (*term, term.rank)


@triton.jit
def _summed(place, inside, PARTS: tl.constexpr, part_stride):
    total = tl.load(place, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(place + part * part_stride, inside, 0.0)
    return total


@triton.jit
def _add_and_norm(
    y, thin, b, RANK: tl.constexpr, stream, weight, added, normed, stride, part_stride, eps,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, WIDTH_2: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token, column, rank = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH_2), tl.arange(0, 16)[None, :]
    inside = column < WIDTH
    factor = tl.load(weight + column, inside, 0.0)
    if RANK:
        own_b, own_thin = b + column[:, None] * RANK + rank, thin + token * stride + rank
        first_b = tl.load(own_b, inside[:, None], 0.0)
    take_turn(EARLY)
    values = _summed(y + token * stride + column, inside, PARTS, part_stride).to(added.dtype.element_ty)
    residual = tl.load(stream + token * WIDTH + column, inside, 0.0)
    if RANK:
        term = tl.sum(first_b * _summed(own_thin, rank >= 0, PARTS, part_stride), 1)
        for first in range(16, RANK, 16):
            more = _summed(own_thin + first, rank >= 0, PARTS, part_stride)
            term += tl.sum(tl.load(own_b + first, inside[:, None], 0.0) * more, 1)
        values += term.to(values.dtype)
    values += residual
    tl.store(added + token * WIDTH + column, values, inside)
    exact = values.to(tl.float32)
    exact *= tl.rsqrt(tl.sum(exact * exact) / WIDTH + eps)
    tl.store(normed + token * WIDTH + column, exact * factor, inside)


def add_and_norm(
    y: Tensor, term: Term | None, stream: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    (tokens, width), added, normed = stream.shape, torch.empty_like(stream), torch.empty_like(stream)
    width_2, early = triton.next_power_of_2(width), early_launch(y.device)
    _add_and_norm[(tokens,)](
        y, *_of(term), stream, weight, added, normed, y.stride(-2), y.stride(0), eps,
        len(y) if y.ndim == 3 else 1, width, width_2, bool(early),
        num_warps=min(max(width_2 // 256, 1), 16), **early,
    )  # fmt: skip
    return added, normed


@triton.jit
def _rows_of_b(b, column, inside, RANK: tl.constexpr, RANK_2: tl.constexpr):
    """The first RANK_2 ranks, which need not wait for the last kernel."""
    if RANK:
        rank = tl.arange(0, RANK_2)[:, None]
        return tl.load(b + column * RANK + rank, inside & (rank < RANK), 0.0)
    else:
        return 0


@triton.jit
def _with_terms(y, thin, b, bs, row, column, row_inside, inside, APART: tl.constexpr, RANK: tl.constexpr):
    """Two tiles of the product, each with its term. All that is needed is asked for at once."""
    left = tl.load(y + row + column, row_inside & inside, 0.0)
    right = tl.load(y + row + column + APART, row_inside & inside, 0.0)
    if RANK:
        left_b, right_b = bs
        left_term, right_term = tl.zeros(left.shape, tl.float32), tl.zeros(left.shape, tl.float32)
        for first in tl.static_range(0, RANK, left_b.shape[0]):
            rank = first + tl.arange(0, left_b.shape[0])
            own_thin = tl.load(thin + row + rank[None, :], row_inside & (rank[None, :] < RANK), 0.0)
            if first:
                place, held = b + column * RANK + rank[:, None], inside & (rank[:, None] < RANK)
                left_b, right_b = tl.load(place, held, 0.0), tl.load(place + APART * RANK, held, 0.0)
            left_term, right_term = tl.dot(own_thin, left_b, left_term), tl.dot(own_thin, right_b, right_term)
        left += left_term.to(left.dtype)
        right += right_term.to(left.dtype)
    return left.to(tl.float32), right.to(tl.float32)


def _ranks_at_once(term: Term | None) -> int:
    return min(triton.next_power_of_2(term.rank), 64) if term else 0


@triton.jit(do_not_specialize=["tokens"])
def _finish_qkv(
    y, thin, b, RANK: tl.constexpr, cos, sin, q_weight, k_weight, eps, tokens, stride,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr, HALF_2: tl.constexpr,
    RANK_2: tl.constexpr, TOKENS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    head, within = tl.program_id(1), tl.arange(0, HALF_2)[None, :]
    column, row, inside = head * 2 * HALF + within, token * stride, within < HALF
    bs = _rows_of_b(b, column, inside, RANK, RANK_2), _rows_of_b(b, column + HALF, inside, RANK, RANK_2)
    if q_weight is not None:
        weight = (q_weight if head < QUERIES else k_weight) + within
        first_weight, second_weight = tl.load(weight, inside, 0.0), tl.load(weight + HALF, inside, 0.0)
    both_inside = (token < tokens) & inside
    cosine = tl.load(cos + token * 2 * HALF + within, both_inside)
    sine = tl.load(sin + token * 2 * HALF + within, both_inside)
    take_turn(EARLY)
    first, second = _with_terms(y, thin, b, bs, row, column, token < tokens, inside, HALF, RANK)
    if head < QUERIES + KEYS:
        if q_weight is not None:
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
            first, second = first * scale * first_weight, second * scale * second_weight
        first, second = first * cosine - second * sine, second * cosine + first * sine
    tl.store(y + row + column, first, both_inside)
    tl.store(y + row + column + HALF, second, both_inside)


def finish_qkv(y: Tensor, term: Term | None, cos: Tensor, sin: Tensor, heads: HeadSizes) -> None:
    if cos.shape[1] != heads.dim:
        return plain.finish_qkv(y, term, cos, sin, heads)
    half, early = heads.dim // 2, early_launch(y.device)
    _finish_qkv[(-(-len(y) // _TOKENS), heads.queries + 2 * heads.keys)](
        y, *_of(term), cos, sin, *(heads.weights or (None, None)), heads.eps, len(y), y.stride(0),
        heads.queries, heads.keys, half, max(triton.next_power_of_2(half), 16), _ranks_at_once(term),
        _TOKENS, bool(early), **early,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _add_and_swiglu(
    y, thin, b, RANK: tl.constexpr, out, tokens, stride, WIDTH: tl.constexpr,
    RANK_2: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = column < WIDTH
    bs = _rows_of_b(b, column, inside, RANK, RANK_2), _rows_of_b(b, column + WIDTH, inside, RANK, RANK_2)
    take_turn(EARLY)
    gate, up = _with_terms(y, thin, b, bs, token * stride, column, token < tokens, inside, WIDTH, RANK)
    tl.store(out + token * WIDTH + column, gate * opening(gate, False) * up, (token < tokens) & inside)


def add_and_swiglu(y: Tensor, term: Term | None) -> Tensor:
    tokens, width, early = len(y), y.shape[1] // 2, early_launch(y.device)
    out = y.new_empty((tokens, width))
    _add_and_swiglu[(-(-tokens // _TOKENS), -(-width // _COLUMNS))](
        y, *_of(term), out, tokens, y.stride(0), width, _ranks_at_once(term), _TOKENS, _COLUMNS,
        bool(early), **early,
    )  # fmt: skip
    return out
