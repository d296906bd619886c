"""Attention for each sequence's newest token, in Triton. It reads only as much cache as the sequence has."""

import triton
import triton.language as tl
from torch import Tensor

_KEY_ELEMENTS = 8192  # of a tile


def takes(keys: Tensor) -> bool:
    return keys.element_size() == 2 and keys.shape[3] <= 256


@triton.jit
def _attend(
    q, k, v, keys, values, positions, sinks, out, q_stride, k_stride, v_stride, capacity, scale,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, GROUP_2: tl.constexpr,
    DIM: tl.constexpr, DIM_2: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A program has one head of keys of one sequence, and the group of queries that share it."""
    slot, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, column = tl.arange(0, GROUP_2)[:, None], tl.arange(0, DIM_2)[None, :]
    place, inside = (head * GROUP + member) * DIM + column, (member < GROUP) & (column < DIM)
    queries = tl.load(q + slot * q_stride + place, inside, 0.0)
    key = tl.load(k + slot * k_stride + head * DIM + column, column < DIM, 0.0)
    value = tl.load(v + slot * v_stride + head * DIM + column, column < DIM, 0.0)
    position = tl.load(positions + slot).to(tl.int32)
    own = slot * tl.num_programs(1) + head
    keys += own * capacity * DIM
    values += own * capacity * DIM
    tl.store(keys + position * DIM + column, key, column < DIM)
    tl.store(values + position * DIM + column, value, column < DIM)

    # The running softmax begins with the new token, which is not read back.
    top = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1, keep_dims=True) * scale
    total = tl.full([GROUP_2, 1], 1.0, tl.float32)
    result = tl.zeros([GROUP_2, DIM_2], tl.float32) + value.to(tl.float32)
    first = 0
    if WINDOW is not None:
        first = tl.maximum(position + 1 - WINDOW, 0)
    for start in range(first, position, TOKENS):
        token = start + tl.arange(0, TOKENS)
        tile, held = token[:, None] * DIM + column, (token[:, None] < position) & (column < DIM)
        scores = tl.dot(queries, tl.trans(tl.load(keys + tile, held, 0.0))) * scale
        scores = tl.where(token[None, :] < position, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top)
        total = total * shrink + tl.sum(weights, 1, keep_dims=True)
        result = tl.dot(weights.to(value.dtype), tl.load(values + tile, held, 0.0), result * shrink)
        top = new_top
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head * GROUP + member, member < GROUP, 0.0).to(tl.float32) - top)
    tl.store(out + own * GROUP * DIM + member * DIM + column, result / total, inside)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: list[Tensor],
    positions: Tensor,
    window: int | None,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """As `slot_cache.NewestTokens.attend`."""
    (rows, heads, dim), group = q.shape, q.shape[1] // k.shape[1]
    q, k, v = (x if x.stride()[1:] == (dim, 1) else x.contiguous() for x in (q, k, v))
    out, (group_2, dim_2) = q.new_empty(q.shape), (max(triton.next_power_of_2(n), 16) for n in (group, dim))
    _attend[(rows, heads // group)](
        q, k, v, *cache, positions, sinks, out, q.stride(0), k.stride(0), v.stride(0), cache[0].shape[2],
        scale, window, group, group_2, dim, dim_2, min(_KEY_ELEMENTS // dim_2, 64),
    )  # fmt: skip
    return out
