"""Kernels that add an adapter's term to a product, in a pass that the step would make anyway.

Each rounds the sum to the product's type before it goes on, as PEFT does: projections.Folded says why.
"""

import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.plain import Term

LARGEST_RANK = 96  # with more, the term is a large product of its own, and cuBLAS is the better at it
_TOKENS, _COLUMNS, _HEADS = 32, 128, 4  # a program's share; the quickest on an H100


@triton.jit
def _with_term(place, thin, b, token, column, tokens_inside, columns_inside, RANK: tl.constexpr):
    values = tl.load(place, tokens_inside & columns_inside)
    term = tl.zeros(values.shape, tl.float32)
    for first in tl.static_range(0, RANK, 16):
        rank = first + tl.arange(0, 16)
        own_thin = tl.load(thin + token * RANK + rank[None, :], tokens_inside, 0.0)
        term = tl.dot(own_thin, tl.load(b + column * RANK + rank[:, None], columns_inside, 0.0), term)
    return values + term.to(values.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _add(
    y, thin, b, residual, tokens, stride, residual_stride,
    WIDTH: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place, inside = y + token * stride + column, (token < tokens) & (column < WIDTH)
    if residual is not None:  # asked for first, so that it arrives while the term is made
        stream = tl.load(residual + token * residual_stride + column, inside)
    values = _with_term(place, thin, b, token, column, token < tokens, column < WIDTH, RANK)
    if residual is not None:
        values += stream
    tl.store(place, values, inside)


def add(y: Tensor, term: Term | None, residual: Tensor | None = None) -> Tensor:
    if term is None or term.rank > LARGEST_RANK:
        return plain.add(y, term, residual)
    tokens, width = y.shape
    strides = y.stride(0), 0 if residual is None else residual.stride(0)
    _add[(-(-width // _COLUMNS), -(-tokens // _TOKENS))](
        y, *term, residual, tokens, *strides, width, term.rank, _TOKENS, _COLUMNS
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _add_and_rotate(
    qkv, thin, b, cos, sin, tokens, stride, HEADS: tl.constexpr, ROTATED: tl.constexpr,
    HALF: tl.constexpr, HALF_2: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    within = tl.arange(0, HALF_2)[None, :]
    inside = (token < tokens) & (within < HALF)
    cosine = tl.load(cos + token * 2 * HALF + within, inside)
    sine = tl.load(sin + token * 2 * HALF + within, inside)
    for head in tl.range(tl.program_id(0) * OWN, tl.minimum(tl.program_id(0) * OWN + OWN, HEADS)):
        column = head * 2 * HALF + within
        place = qkv + token * stride + column
        first = _with_term(place, thin, b, token, column, token < tokens, within < HALF, RANK)
        second = _with_term(place + HALF, thin, b, token, column + HALF, token < tokens, within < HALF, RANK)
        tl.store(place, tl.where(head < ROTATED, first * cosine - second * sine, first), inside)
        tl.store(place + HALF, tl.where(head < ROTATED, second * cosine + first * sine, second), inside)


def add_and_rotate_whole_heads(qkv: Tensor, term: Term, cos: Tensor, sin: Tensor, qk_width: int) -> None:
    (tokens, width), head_dim = qkv.shape, cos.shape[1]
    heads, half = width // head_dim, head_dim // 2
    sizes = heads, qk_width // head_dim, half, max(1 << (half - 1).bit_length(), 16), term.rank
    _add_and_rotate[(-(-heads // _HEADS), -(-tokens // _TOKENS))](
        qkv, *term, cos, sin, tokens, qkv.stride(0), *sizes, _TOKENS, _HEADS
    )
