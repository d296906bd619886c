"""Triton kernels for generating: attention for each sequence's newest token, and drawing the next one."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_KEY_ELEMENTS = 8192  # of a tile
_LOGITS = 4096  # of a block
_LOG2_E = tl.constexpr(math.log2(math.e))


@functools.cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """Options with which a kernel starts before the last has ended. It must then call `take_turn`."""
    can = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"launch_pdl": True} if can else {}


@triton.jit
def take_turn(EARLY: tl.constexpr):
    """Waits for the last kernel. Until then, write nothing, and read nothing that a layer writes."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def takes(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype.itemsize == 2 and head_dim <= 256


@triton.jit
def _tensor_at(address, like):
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit
def _attend(
    q, k, v, place, positions, sinks, out, q_stride, k_stride, v_stride, scale,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, GROUP_2: tl.constexpr,
    DIM: tl.constexpr, DIM_2: tl.constexpr, TOKENS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program has one head of keys of one sequence, and the group of queries that share it.

    The queries are the products' columns, since a Hopper GPU's quickest products need 64 rows.
    """
    head, slot = tl.program_id(0), tl.program_id(1).to(tl.int64)
    member, column = tl.arange(0, GROUP_2)[None, :], tl.arange(0, DIM_2)
    own, position = slot * tl.num_programs(0) + head, tl.load(positions + slot).to(tl.int32)
    before = own * tl.load(place + 2) * DIM
    keys, values = _tensor_at(place, k) + before, _tensor_at(place + 1, v) + before
    inside, result = (member < GROUP) & (column[:, None] < DIM), tl.zeros([DIM_2, GROUP_2], tl.float32)
    take_turn(EARLY)
    if position > 0:
        queries = tl.load(q + slot * q_stride + (head * GROUP + member) * DIM + column[:, None], inside, 0.0)
        key = tl.load(k + slot * k_stride + head * DIM + column, column < DIM)
        value = tl.load(v + slot * v_stride + head * DIM + column, column < DIM)
        tl.store(keys + position * DIM + column, key, column < DIM)
        tl.store(values + position * DIM + column, value, column < DIM)
        tl.debug_barrier()  # other threads read them back
        top, totals = tl.full([1, GROUP_2], -1e30, tl.float32), tl.zeros([TOKENS, GROUP_2], tl.float32)
        first = 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)
        for start in range(first, position + 1, TOKENS):
            token = start + tl.arange(0, TOKENS)[:, None]
            tile, held = token * DIM + column[None, :], (token <= position) & (column[None, :] < DIM)
            scores = tl.dot(tl.load(keys + tile, held, 0.0), queries) * (scale * _LOG2_E)
            scores = tl.where(token <= position, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
            shrink, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top)
            top, totals = new_top, totals * shrink + weights
            seen = tl.trans(tl.load(values + tile, held, 0.0))
            result = tl.dot(seen, weights.to(value.dtype), result * shrink)
        total = tl.sum(totals, 0, keep_dims=True)
        if sinks is not None:
            sink = tl.load(sinks + head * GROUP + member, member < GROUP, 0.0).to(tl.float32)
            total += tl.exp2(sink * _LOG2_E - top)
        result /= total
    tl.store(out + (own * GROUP + member) * DIM + column[:, None], result, inside)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    place: Tensor,
    positions: Tensor,
    window: int | None,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """As `slot_cache.NewestTokens.attend`, given the cache's `place_of`.

    A slot at position 0 is a spare one. It gets zeros, and needs no row in the cache.
    """
    (rows, heads, dim), group = q.shape, q.shape[1] // k.shape[1]
    q, k, v = (x if x.stride()[1:] == (dim, 1) else x.contiguous() for x in (q, k, v))
    out, (group_2, dim_2) = q.new_empty(q.shape), (max(triton.next_power_of_2(n), 16) for n in (group, dim))
    early = early_launch(q.device)
    _attend[(heads // group, rows)](
        q, k, v, place, positions, sinks, out, q.stride(0), k.stride(0), v.stride(0), scale,
        window, group, group_2, dim, dim_2, min(_KEY_ELEMENTS // dim_2, 64), bool(early), **early,
    )  # fmt: skip
    return out


@triton.jit
def _block_of(logits, stride, heat, block, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    column = block * BLOCK + tl.arange(0, BLOCK)
    logits += tl.program_id(0).to(tl.int64) * stride
    found = tl.load(logits + column, column < VOCABULARY, -float("inf"))
    return found.to(tl.float32) / tl.where(heat > 0, heat, 1.0)


@triton.jit
def _sum_blocks(logits, stride, heats, tops, sums, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    values = _block_of(logits, stride, tl.load(heats + tl.program_id(0)), tl.program_id(1), VOCABULARY, BLOCK)
    own, top = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.maximum(tl.max(values), -1e30)
    tl.store(tops + own, top)
    tl.store(sums + own, tl.sum(tl.exp(values - top)))


@triton.jit
def _reaching(chances, wanted):
    """The first place with a chance at which they add up to `wanted`, and what was still wanted there."""
    place, totals = tl.arange(0, chances.shape[0]), tl.cumsum(chances)
    last = tl.max(tl.where(chances > 0, place, 0))  # if rounding leaves them short
    found = tl.min(tl.where((totals >= wanted) & (chances > 0), place, last))
    return found, wanted - tl.sum(tl.where(place < found, chances, 0.0))


@triton.jit(do_not_specialize_on_alignment=["shares"])
def _draw(
    logits, stride, heats, shares, tops, sums, tokens, log_probs,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, BLOCKS_2: tl.constexpr,
):  # fmt: skip
    """First a block of the vocabulary, and then a token in it."""
    row, every = tl.program_id(0), tl.arange(0, BLOCKS_2)
    heat, own_tops = tl.load(heats + row), tl.load(tops + row * BLOCKS + every, every < BLOCKS, -float("inf"))
    top = tl.max(own_tops)
    chances = tl.load(sums + row * BLOCKS + every, every < BLOCKS, 0.0) * tl.exp(own_tops - top)
    total = tl.sum(chances)
    block, rest = _reaching(chances, tl.load(shares + row) * total)
    block = tl.where(heat > 0, block, tl.argmax(own_tops, 0))
    values = _block_of(logits, stride, heat, block, VOCABULARY, BLOCK) - top
    place, _ = _reaching(tl.exp(values), rest)
    place = tl.where(heat > 0, place, tl.argmax(values, 0))
    tl.store(tokens + row, tl.minimum(block * BLOCK + place, VOCABULARY - 1))
    tl.store(log_probs + row, tl.sum(tl.where(tl.arange(0, BLOCK) == place, values, 0.0)) - tl.log(total))


def draw(logits: Tensor, heats: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """As `choosing.draw`."""
    (rows, vocabulary), blocks = logits.shape, -(-logits.shape[1] // _LOGITS)
    tops, sums = heats.new_empty((rows, blocks)), heats.new_empty((rows, blocks))
    tokens, log_probs = heats.new_empty(rows, dtype=torch.int64), heats.new_empty(rows)
    _sum_blocks[(rows, blocks)](logits, logits.stride(0), heats, tops, sums, vocabulary, _LOGITS)
    _draw[(rows,)](
        logits, logits.stride(0), heats, shares, tops, sums, tokens, log_probs,
        vocabulary, _LOGITS, blocks, triton.next_power_of_2(blocks), num_warps=8,
    )  # fmt: skip
    return tokens, log_probs
