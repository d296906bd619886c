"""What a layer does between its products while it generates, in one kernel each time.

With one token a row, a kernel's time is mostly its launch. So on a Hopper GPU or a newer one each is
launched before the last has ended, and has the GPU fetch the weights of the next product meanwhile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.inference.slot_kernels import early_launch, fetch, take_turn
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.plain import HeadNorms, Term
from nbfinetune.train.engines.fast.swiglu_kernels import opening

_TOKENS, _COLUMNS = 16, 128
FETCHED = {"norm": 12e6, "heads": 12e6, "swiglu": 12e6}


@triton.jit
def _fetch_rows(weights, rows, stride, size, THREADS: tl.constexpr):
    """The first `size` bytes of each row."""
    if weights is not None:
        program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        programs = tl.num_programs(0) * tl.num_programs(1)
        for first in range(program, rows, programs * THREADS):
            row = first + tl.arange(0, THREADS) * programs
            fetch(weights + row * stride, tl.where(row < rows, size, 0))


def _soon(weights: Tensor, kind: str) -> tuple[Tensor | None, int, int, int]:
    size = min(int(FETCHED[kind]) // len(weights), 2 * weights.shape[1]) // 128 * 128
    return weights if size and early_launch(weights.device) else None, len(weights), weights.stride(0), size


def _of(term: Term | None) -> tuple[Tensor | None, Tensor | None, int]:
    return (None, None, 0) if term is None else (*term, term.rank)


@triton.jit
def _summed(place, inside, SPLITS: tl.constexpr, split_stride):
    total = tl.load(place, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, SPLITS):
        total += tl.load(place + part * split_stride, inside, 0.0)
    return total


@triton.jit
def _add_and_norm(
    y, thin, b, RANK: tl.constexpr, stream, weight, added, normed, stride, eps, soon, rows, soon_stride, size,
    WIDTH: tl.constexpr, WIDTH_2: tl.constexpr, THREADS: tl.constexpr, SPLITS: tl.constexpr, split_stride,
    EARLY: tl.constexpr,
):  # fmt: skip
    token, column, rank = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH_2), tl.arange(0, 16)
    inside = column < WIDTH
    factor = tl.load(weight + column, inside, 0.0)
    if RANK:
        own_b = b + column[:, None] * RANK + rank[None, :]
        first_b = tl.load(own_b, inside[:, None], 0.0)
    take_turn(EARLY)
    values = _summed(y + token * stride + column, inside, SPLITS, split_stride).to(added.dtype.element_ty)
    residual = tl.load(stream + token * WIDTH + column, inside, 0.0)
    if RANK:
        own_thin = thin + token * stride + rank[None, :]
        first_thin = _summed(own_thin, rank[None, :] >= 0, SPLITS, split_stride)
    _fetch_rows(soon, rows, soon_stride, size, THREADS)
    if RANK:
        term = tl.sum(first_b * first_thin, 1)
        for first in range(16, RANK, 16):
            more = _summed(own_thin + first, rank[None, :] >= 0, SPLITS, split_stride)
            term += tl.sum(tl.load(own_b + first, inside[:, None], 0.0) * more, 1)
        values += term.to(values.dtype)
    values += residual
    tl.store(added + token * WIDTH + column, values, inside)
    exact = values.to(tl.float32)
    exact *= tl.rsqrt(tl.sum(exact * exact) / WIDTH + eps)
    tl.store(normed + token * WIDTH + column, exact * factor, inside)


def add_and_norm(
    y: Tensor, term: Term | None, stream: Tensor, weight: Tensor, eps: float, soon: Tensor
) -> tuple[Tensor, Tensor]:
    (tokens, width), added, normed = stream.shape, torch.empty_like(stream), torch.empty_like(stream)
    width_2, early = triton.next_power_of_2(width), early_launch(y.device)
    warps = min(max(width_2 // 256, 1), 16)
    _add_and_norm[(tokens,)](
        y, *_of(term), stream, weight, added, normed, y.stride(-2), eps, *_soon(soon, "norm"),
        width, width_2, 32 * warps, len(y) if y.ndim == 3 else 1, y.stride(0), bool(early), num_warps=warps, **early,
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
def _with_term(y, thin, b, first_b, row, column, row_inside, inside, RANK: tl.constexpr):
    values = tl.load(y + row + column, row_inside & inside, 0.0)
    if RANK:
        term, ranks = tl.zeros(values.shape, tl.float32), tl.arange(0, first_b.shape[0])
        for first in tl.static_range(0, RANK, first_b.shape[0]):
            rank, own_b = first + ranks, first_b
            if first:
                own_b = tl.load(b + column * RANK + rank[:, None], inside & (rank[:, None] < RANK), 0.0)
            own_thin = tl.load(thin + row + rank[None, :], row_inside & (rank[None, :] < RANK), 0.0)
            term = tl.dot(own_thin, own_b, term)
        values += term.to(values.dtype)
    return values


def _ranks_at_once(term: Term | None) -> int:
    return min(triton.next_power_of_2(term.rank), 64) if term else 0


@triton.jit(do_not_specialize=["tokens"])
def _finish_qkv(
    y, thin, b, RANK: tl.constexpr, cos, sin, q_weight, k_weight, eps, tokens, stride,
    soon, rows, soon_stride, size, QUERIES: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr,
    HALF_2: tl.constexpr, RANK_2: tl.constexpr, TOKENS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    head, within = tl.program_id(1), tl.arange(0, HALF_2)[None, :]
    column, row, inside = head * 2 * HALF + within, token * stride, within < HALF
    first_b = _rows_of_b(b, column, inside, RANK, RANK_2)
    second_b = _rows_of_b(b, column + HALF, inside, RANK, RANK_2)
    if q_weight is not None:
        weight = (q_weight if head < QUERIES else k_weight) + within
        first_weight, second_weight = tl.load(weight, inside, 0.0), tl.load(weight + HALF, inside, 0.0)
    take_turn(EARLY)
    both_inside = (token < tokens) & inside
    cosine = tl.load(cos + token * 2 * HALF + within, both_inside)
    sine = tl.load(sin + token * 2 * HALF + within, both_inside)
    first = _with_term(y, thin, b, first_b, row, column, token < tokens, inside, RANK).to(tl.float32)
    second = _with_term(y, thin, b, second_b, row, column + HALF, token < tokens, inside, RANK).to(tl.float32)
    _fetch_rows(soon, rows, soon_stride, size, 128)
    if head < QUERIES + KEYS:
        if q_weight is not None:
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
            first, second = first * scale * first_weight, second * scale * second_weight
        first, second = first * cosine - second * sine, second * cosine + first * sine
    tl.store(y + row + column, first, both_inside)
    tl.store(y + row + column + HALF, second, both_inside)


def finish_qkv(
    y: Tensor, term: Term | None, cos: Tensor, sin: Tensor, heads: HeadNorms, soon: Tensor
) -> None:
    if cos.shape[1] != heads.dim:
        return plain.finish_qkv(y, term, cos, sin, heads, soon)
    half, early = heads.dim // 2, early_launch(y.device)
    _finish_qkv[(-(-len(y) // _TOKENS), heads.queries + 2 * heads.keys)](
        y, *_of(term), cos, sin, *(heads.weights or (None, None)), heads.eps, len(y), y.stride(0),
        *_soon(soon, "heads"), heads.queries, heads.keys, half, max(triton.next_power_of_2(half), 16),
        _ranks_at_once(term), _TOKENS, bool(early), **early,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _add_and_swiglu(
    y, thin, b, RANK: tl.constexpr, out, tokens, stride, soon, rows, soon_stride, size, WIDTH: tl.constexpr,
    RANK_2: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, inside = token * stride, column < WIDTH
    gate_b = _rows_of_b(b, column, inside, RANK, RANK_2)
    up_b = _rows_of_b(b, column + WIDTH, inside, RANK, RANK_2)
    take_turn(EARLY)
    gate = _with_term(y, thin, b, gate_b, row, column, token < tokens, inside, RANK).to(tl.float32)
    up = _with_term(y, thin, b, up_b, row, column + WIDTH, token < tokens, inside, RANK)
    _fetch_rows(soon, rows, soon_stride, size, 128)
    tl.store(out + token * WIDTH + column, gate * opening(gate, False) * up, (token < tokens) & inside)


def add_and_swiglu(y: Tensor, term: Term | None, soon: Tensor) -> Tensor:
    tokens, width, early = len(y), y.shape[1] // 2, early_launch(y.device)
    out = y.new_empty((tokens, width))
    _add_and_swiglu[(-(-tokens // _TOKENS), -(-width // _COLUMNS))](
        y, *_of(term), out, tokens, y.stride(0), *_soon(soon, "swiglu"), width,
        _ranks_at_once(term), _TOKENS, _COLUMNS, bool(early), **early,
    )  # fmt: skip
    return out
