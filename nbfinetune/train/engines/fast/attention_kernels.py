"""Causal attention over rows laid end to end, with grouped keys, a sliding window and sinks, in Triton.

It follows FlashAttention's method: scores are made a tile at a time and never stored. Unlike torch's
kernel it reads and writes any stride, so Q, K, V and their gradients stay in one matrix with no copy.
It uses no atomic operations, so it gives the same bits each time.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast import long_attention
from nbfinetune.train.engines.fast.batch import KEY_TILE, QUERY_TILE, PackedBatch
from nbfinetune.train.engines.fast.plain import Heads

_NARROW, _WIDE = 128, 256  # wider heads get smaller tiles, or the sums would not fit in registers
_LOG2_E = tl.constexpr(math.log2(math.e))
# Not infinities: a window can hide a whole tile, and inf - inf is NaN.
_HIDDEN, _LOWEST = tl.constexpr(-1e30), tl.constexpr(-1e20)


class _Tuning(NamedTuple):
    """How a kernel is launched. The settings for Hopper are the quickest that were tried on an H200."""

    parts: int = 1
    """Programs for a tile: of queries, each takes some tokens; of keys, one takes K and the other V."""
    turn: int = 32
    """The tokens of one turn of a kernel's loop."""
    warps: int = 4
    stages: int = 3
    registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        fusion = {"enable_fp_fusion": True}  # from Triton 3.10 on, it is not the default
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers, **fusion}


@triton.jit
def _tile(tiles):
    entry = tiles + tl.program_id(1) * 3
    return tl.load(entry), tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)


@triton.jit
def _places(tensor, stride, first, length, COUNT: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr):
    """Of COUNT tokens from `first` on. Only scalars change from turn to turn, which spares registers."""
    token, column = tl.arange(0, COUNT)[:, None], tl.arange(0, DIM_2)[None, :]
    inside = (first + token).to(tl.uint32) < length.to(tl.uint32)  # so a negative one is outside too
    if DIM != DIM_2:
        inside &= column < DIM
    return tensor + tl.cast(first, tl.int64) * stride + (token * stride + column), inside


@triton.jit
def _load(tensor, stride, first, length, COUNT: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr):
    places, inside = _places(tensor, stride, first, length, COUNT, DIM, DIM_2)
    return tl.load(places, inside, 0.0)


@triton.jit
def _store(tensor, stride, first, length, values, DIM: tl.constexpr):
    places, inside = _places(tensor, stride, first, length, values.shape[0], DIM, values.shape[1])
    tl.store(places, values, inside)


@triton.jit
def _seen(queries, keys, WINDOW: tl.constexpr):
    seen = queries >= keys
    if WINDOW > 0:
        seen &= queries - keys < WINDOW
    return seen


@triton.jit
def _first_key(offset, WINDOW: tl.constexpr, TURN: tl.constexpr):
    return tl.maximum(offset - WINDOW + 1, 0) // TURN * TURN if WINDOW > 0 else 0


@triton.jit
def _own_columns(whole, tensor, stride, first, length, SLICES: tl.constexpr):
    """Sums over the widest heads do not fit in registers, so a program makes one slice of their columns."""
    if SLICES > 1:
        width: tl.constexpr = whole.shape[1] // SLICES
        return _load(tensor + tl.program_id(2) * width, stride, first, length, whole.shape[0], width, width)
    else:
        return whole


@triton.jit
def _store_own(tensor, stride, first, length, values, DIM: tl.constexpr, SLICES: tl.constexpr):
    _store(tensor + tl.program_id(2) * values.shape[1], stride, first, length, values, DIM // SLICES)


@triton.jit
def _forward(
    q, k, v, sinks, out, log_sums, tiles, q_stride, k_stride, v_stride, out_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr, SLICES: tl.constexpr,
    WINDOW: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) // PARTS
    start, length, offset = _tile(tiles)
    offset += tl.program_id(0) % PARTS * TILE
    queries = offset + tl.arange(0, TILE)
    query = _load(q + start * q_stride + head * DIM, q_stride, offset, length, TILE, DIM, DIM_2)
    k += start * k_stride + head // GROUP * DIM
    v += start * v_stride + head // GROUP * DIM + tl.program_id(2) * (DIM_2 // SLICES)
    scale *= _LOG2_E
    # The first key that a query sees fades this total to nothing. Those before the row's start keep it.
    top, total = tl.full([TILE], _LOWEST, tl.float32), tl.full([TILE], 1.0, tl.float32)
    if sinks is not None:  # a key with this score and no value
        top = tl.zeros([TILE], tl.float32) + tl.load(sinks + head).to(tl.float32) * _LOG2_E
    result = tl.zeros([TILE, DIM_2 // SLICES], tl.float32)
    for first in range(_first_key(offset, WINDOW, TURN), offset + TILE, TURN):
        scores = tl.dot(query, tl.trans(_load(k, k_stride, first, length, TURN, DIM, DIM_2)))
        if WINDOW > 0 or first + TURN > offset:
            scores = tl.where(_seen(queries[:, None], first + tl.arange(0, TURN), WINDOW), scores, _HIDDEN)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(shares, 1)
        values = _load(v, v_stride, first, length, TURN, DIM // SLICES, DIM_2 // SLICES)
        result = tl.dot(shares.to(values.dtype), values, result * fade[:, None])
    out += start * out_stride + head * DIM
    _store_own(out, out_stride, offset, length, result / total[:, None], DIM, SLICES)
    tl.store(log_sums + start * HEADS + head * length + queries, top + tl.log2(total), queries >= 0)


@triton.jit
def _query_gradients(
    q, k, v, out, grad, log_sums, means, dq, tiles,
    q_stride, k_stride, v_stride, out_stride, grad_stride, d_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr, SLICES: tl.constexpr,
    WINDOW: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) // PARTS
    start, length, offset = _tile(tiles)
    offset += tl.program_id(0) % PARTS * TILE
    queries = offset + tl.arange(0, TILE)
    query = _load(q + start * q_stride + head * DIM, q_stride, offset, length, TILE, DIM, DIM_2)
    incoming = _load(grad + start * grad_stride + head * DIM, grad_stride, offset, length, TILE, DIM, DIM_2)
    output = _load(out + start * out_stride + head * DIM, out_stride, offset, length, TILE, DIM, DIM_2)
    # What the softmax's gradient subtracts. The keys' kernel needs it too, and runs after this one.
    mean = tl.sum(incoming.to(tl.float32) * output.to(tl.float32), 1)
    own = start * HEADS + head * length + queries
    tl.store(means + own, mean, queries >= 0)
    log_sum = tl.load(log_sums + own, queries >= 0, 0.0)
    k += start * k_stride + head // GROUP * DIM
    v += start * v_stride + head // GROUP * DIM
    result = tl.zeros([TILE, DIM_2 // SLICES], tl.float32)
    for first in range(_first_key(offset, WINDOW, TURN), offset + TILE, TURN):
        key = _load(k, k_stride, first, length, TURN, DIM, DIM_2)
        scores = tl.dot(query, tl.trans(key))
        share_grads = tl.dot(incoming, tl.trans(_load(v, v_stride, first, length, TURN, DIM, DIM_2)))
        shares = tl.exp2(scores * (scale * _LOG2_E) - log_sum[:, None])
        if WINDOW > 0 or first + TURN > offset:
            shares = tl.where(_seen(queries[:, None], first + tl.arange(0, TURN), WINDOW), shares, 0.0)
        key = _own_columns(key, k, k_stride, first, length, SLICES)
        result = tl.dot((shares * (share_grads - mean[:, None])).to(key.dtype), key, result)
    _store_own(dq + start * d_stride + head * DIM, d_stride, offset, length, result * scale, DIM, SLICES)


@triton.jit
def _statistics(log_sums, means, turn, offset, length, GROUP: tl.constexpr, TURN: tl.constexpr):
    queries = offset + turn // GROUP * TURN + tl.arange(0, TURN)
    place, inside = turn % GROUP * length + queries, queries < length
    return tl.load(log_sums + place, inside, 0.0), tl.load(means + place, inside, 0.0)


@triton.jit
def _key_tile(
    dk, dv, tensors, strides, scale, own,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr, SLICES: tl.constexpr,
    WINDOW: tl.constexpr, TILE: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    """One of `dk` and `dv` may be None."""
    q, k, v, grad, log_sums, means, tiles = tensors
    q_stride, k_stride, v_stride, grad_stride, d_stride = strides
    start, length, offset = _tile(tiles)
    keys = offset + tl.arange(0, TILE)
    key = _load(k + start * k_stride + own * DIM, k_stride, offset, length, TILE, DIM, DIM_2)
    value = _load(v + start * v_stride + own * DIM, v_stride, offset, length, TILE, DIM, DIM_2)
    q += start * q_stride
    grad += start * grad_stride
    log_sums += start * HEADS + own * GROUP * length
    means += start * HEADS + own * GROUP * length
    end = tl.minimum(offset + TILE + WINDOW - 1, length) if WINDOW > 0 else length
    key_result = tl.zeros([TILE, DIM_2 // SLICES], tl.float32)
    value_result = tl.zeros([TILE, DIM_2 // SLICES], tl.float32)
    ahead = _statistics(log_sums, means, 0, offset, length, GROUP, TURN)
    # One loop over both the queries and the heads that share these keys, so that it is one pipeline.
    for turn in range(tl.cdiv(end - offset, TURN) * GROUP):
        head, first = own * GROUP + turn % GROUP, offset + turn // GROUP * TURN
        queries = first + tl.arange(0, TURN)
        # Past the row's end these are zero, and so add nothing.
        query = _load(q + head * DIM, q_stride, first, length, TURN, DIM, DIM_2)
        incoming = _load(grad + head * DIM, grad_stride, first, length, TURN, DIM, DIM_2)
        # A turn ahead, into registers. Triton would pass these through shared memory, which is slower.
        log_sum, mean = ahead
        ahead = _statistics(log_sums, means, turn + 1, offset, length, GROUP, TURN)
        scores = tl.dot(key, tl.trans(query))
        if dk is not None:
            share_grads = tl.dot(value, tl.trans(incoming))
        shares = tl.exp2(scores * (scale * _LOG2_E) - log_sum[None, :])
        if WINDOW > 0 or first < offset + TILE:
            shares = tl.where(_seen(queries[None, :], keys[:, None], WINDOW), shares, 0.0)
        if dv is not None:
            incoming = _own_columns(incoming, grad + head * DIM, grad_stride, first, length, SLICES)
            value_result = tl.dot(shares.to(incoming.dtype), incoming, value_result)
        if dk is not None:
            query = _own_columns(query, q + head * DIM, q_stride, first, length, SLICES)
            key_result = tl.dot((shares * (share_grads - mean[None, :])).to(query.dtype), query, key_result)
    if dk is not None:
        _store_own(
            dk + start * d_stride + own * DIM, d_stride, offset, length, key_result * scale, DIM, SLICES
        )
    if dv is not None:
        _store_own(dv + start * d_stride + own * DIM, d_stride, offset, length, value_result, DIM, SLICES)


@triton.jit
def _key_gradients(
    q, k, v, grad, log_sums, means, dk, dv, tiles, q_stride, k_stride, v_stride, grad_stride, d_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_2: tl.constexpr, SLICES: tl.constexpr,
    WINDOW: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    tensors, own = (q, k, v, grad, log_sums, means, tiles), tl.program_id(0) // PARTS
    strides = q_stride, k_stride, v_stride, grad_stride, d_stride
    if PARTS == 1:
        _key_tile(dk, dv, tensors, strides, scale, own, HEADS, GROUP, DIM, DIM_2, SLICES, WINDOW, TILE, TURN)
    elif tl.program_id(0) % 2 == 0:
        _key_tile(
            dk, None, tensors, strides, scale, own, HEADS, GROUP, DIM, DIM_2, SLICES, WINDOW, TILE, TURN
        )
    else:
        _key_tile(
            None, dv, tensors, strides, scale, own, HEADS, GROUP, DIM, DIM_2, SLICES, WINDOW, TILE, TURN
        )


@functools.cache
def _generation(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 9)


def has_large_shared_memory(device: torch.device) -> bool:
    """Data-centre GPUs give a program 163 KiB or more, and desktop ones 99."""
    return _generation(device) == (8, 0) or _generation(device)[0] in (9, 10)


def is_hopper(device: torch.device) -> bool:
    return _generation(device)[0] == 9


def takes_head(device: torch.device, dim: int) -> bool:
    if dim == 2 * _WIDE:
        return is_hopper(device)
    return dim <= (_WIDE if has_large_shared_memory(device) else _NARROW)


@functools.cache
def _tunings(device: torch.device, head_dim: int) -> tuple[_Tuning, _Tuning, _Tuning]:
    """Of the three kernels, in their order."""
    if not is_hopper(device):  # a desktop GPU lacks the shared memory for a third stage
        if head_dim > _NARROW:
            return _Tuning(2, warps=8, stages=2), _Tuning(2, warps=8, stages=2), _Tuning(warps=8, stages=2)
        return _Tuning(2), _Tuning(warps=8, stages=2), _Tuning()
    if head_dim > _WIDE:
        return _Tuning(2, 16), _Tuning(2, 16, stages=2), _Tuning(2, 16, stages=2)
    if head_dim > _NARROW:
        return _Tuning(2, stages=2), _Tuning(warps=8), _Tuning(2)
    if head_dim <= 64:
        return _Tuning(2, 64), _Tuning(2, 64), _Tuning(turn=64)
    return _Tuning(2), _Tuning(warps=8, registers=128), _Tuning()  # two on a multiprocessor


def _slices(heads: Heads) -> int:
    return -(-heads.dim // _WIDE)


def _settings(q: Tensor, k: Tensor, heads: Heads) -> tuple[Any, ...]:
    padded_dim = max(1 << (heads.dim - 1).bit_length(), 16)
    counts = q.shape[1] // heads.dim, q.shape[1] // k.shape[1]
    return heads.scale or heads.dim**-0.5, *counts, heads.dim, padded_dim, _slices(heads), heads.window or 0


def _is_for_cudnn(q: Tensor, batch: PackedBatch, heads: Heads) -> bool:
    return q.is_cuda and is_hopper(q.device) and long_attention.takes(batch, heads)


def attention(q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, heads: Heads, out: Tensor) -> Any:
    if _is_for_cudnn(q, batch, heads):
        return long_attention.attention(q, k, v, batch, heads, out)
    count, tiles, how = q.shape[1] // heads.dim, batch.query_tiles, _tunings(q.device, heads.dim)[0]
    log_sums = q.new_empty(q.shape[0] * count, dtype=torch.float32)
    _forward[(count * how.parts, tiles.shape[0] // 3, _slices(heads))](
        q, k, v, heads.sinks, out, log_sums, tiles, q.stride(0), k.stride(0), v.stride(0), out.stride(0),
        *_settings(q, k, heads), QUERY_TILE // how.parts, how.parts, how.turn, **how.options,
    )  # fmt: skip
    return q, k, v, out, log_sums


def attention_backward(
    grad: Tensor, saved: Any, batch: PackedBatch, heads: Heads, outs: tuple[Tensor, Tensor, Tensor]
) -> None:
    """`outs` are for the gradients of Q, K and V, and the last two share a stride. Sinks get none."""
    if _is_for_cudnn(grad, batch, heads):
        long_attention.attention_backward(grad, saved, batch, heads, outs)
        return
    (q, k, v, out, log_sums), (dq, dk, dv) = saved, outs
    settings, (_, how, for_keys) = _settings(q, k, heads), _tunings(q.device, heads.dim)
    means, strides = torch.empty_like(log_sums), (q.stride(0), k.stride(0), v.stride(0))
    _query_gradients[(q.shape[1] // heads.dim * how.parts, batch.query_tiles.shape[0] // 3, _slices(heads))](
        q, k, v, out, grad, log_sums, means, dq, batch.query_tiles, *strides, out.stride(0), grad.stride(0),
        dq.stride(0), *settings, QUERY_TILE // how.parts, how.parts, how.turn, **how.options,
    )  # fmt: skip
    how = for_keys
    _key_gradients[(k.shape[1] // heads.dim * how.parts, batch.key_tiles.shape[0] // 3, _slices(heads))](
        q, k, v, grad, log_sums, means, dk, dv, batch.key_tiles, *strides, grad.stride(0), dk.stride(0),
        *settings, KEY_TILE, how.parts, how.turn, **how.options,
    )  # fmt: skip
