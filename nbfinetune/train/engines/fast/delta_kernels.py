"""The gated delta rule of Qwen3.5's linear attention, over rows laid end to end, in Triton.

It follows the chunked method of Yang et al., "Gated Delta Networks" (2024). Each head carries a state S
from chunk to chunk. Let e be the decay from the chunk's start to each token, f that from each token to the
chunk's end, and D that between two tokens. Then for a chunk:

    T = inverse(I + beta K K' D, below the diagonal)      P = Q K' D, on and below the diagonal
    N = T beta (V - e K S)                                the values that are written
    O = e Q S + P N                                       S <- e[-1] S + K' (f N)

T and P need no state, so all chunks make them at once. Only the last two lines go chunk by chunk.
"""

from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.attention_kernels import has_large_shared_memory, is_hopper
from nbfinetune.train.engines.fast.batch import CHUNK, PackedBatch

_CHUNK = tl.constexpr(CHUNK)
_COLUMNS = 32  # of the state, which one program carries; on Hopper twice as many are quicker


@triton.jit
def _row(spans):
    entry = spans + tl.program_id(2) * 3
    return tl.load(entry), tl.load(entry + 1).to(tl.int32), tl.load(entry + 2)


@triton.jit
def _places(tensor, stride, first, count, WIDTH: tl.constexpr):
    """Of a chunk that begins with the token `first`, and has `count` tokens before its row ends."""
    token = tl.arange(0, _CHUNK)[:, None]
    return tensor + first * stride + (token * stride + tl.arange(0, WIDTH)[None, :]), token < count


@triton.jit
def _load(tensor, stride, first, count, WIDTH: tl.constexpr):
    places, inside = _places(tensor, stride, first, count, WIDTH)
    return tl.load(places, inside, 0.0)


@triton.jit
def _store(tensor, stride, first, count, values):
    places, inside = _places(tensor, stride, first, count, values.shape[1])
    tl.store(places, values, inside)


@triton.jit
def _gates(decay, beta, head, first, count, HEADS: tl.constexpr):
    """The logarithms of e and of its last value, and beta. Past the row's end nothing decays."""
    token = tl.arange(0, _CHUNK)
    own = tl.load(decay + (first + token) * HEADS + head, token < count, 0.0).to(tl.float32)
    rate = tl.load(beta + (first + token) * HEADS + head, token < count, 0.0).to(tl.float32)
    return tl.cumsum(own, 0), tl.sum(own), rate


@triton.jit
def _between(decayed):
    """D, which is zero above the diagonal; and where a token is after another."""
    later, earlier = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    return tl.exp(tl.where(later >= earlier, decayed[:, None] - decayed[None, :], -1e4)), later > earlier


@triton.jit
def _state(
    states, chunk, head, column,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    places = tl.arange(0, KEY)[:, None] * VALUE + tl.arange(0, COLUMNS)[None, :]
    return states + (chunk * HEADS + head) * (KEY * VALUE) + column + places


@triton.jit
def _prepare(
    q, k, decay, beta, solved, scores, spans, k_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    start, length, _ = _row(spans)
    first, count = start + tl.program_id(1) * _CHUNK, length - tl.program_id(1) * _CHUNK
    if count <= 0:
        return
    decayed, _whole, rate = _gates(decay, beta, head, first, count, HEADS)
    fades, after = _between(decayed)
    key = _load(k + head // GROUP * KEY, k_stride, first, count, KEY)
    query = _load(q + head // GROUP * KEY, k_stride, first, count, KEY)
    _store(scores + head * _CHUNK, HEADS * _CHUNK, first, count, tl.dot(query, tl.trans(key)) * fades * scale)
    lower = tl.where(after, tl.dot(key, tl.trans(key)) * fades * rate[:, None], 0.0)
    # By blocks on the diagonal, whose size doubles. A power series would lose all digits if keys repeat.
    apart = tl.arange(0, _CHUNK)[:, None] ^ tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, 6):
        inverse -= tl.dot(tl.dot(inverse, tl.where(apart >> level == 1, lower, 0.0)), inverse)
    _store(solved + head * _CHUNK, HEADS * _CHUNK, first, count, inverse)


@triton.jit
def _scan(
    q, k, v, decay, beta, solved, scores, written, states, out, spans, k_stride, v_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, column = tl.program_id(1), tl.program_id(0) * COLUMNS
    start, length, earlier = _row(spans)
    own, state = head * VALUE + column, tl.zeros([KEY, COLUMNS], tl.float32)
    for chunk in range(tl.cdiv(length, _CHUNK)):
        first, count = start + chunk * _CHUNK, length - chunk * _CHUNK
        decayed, whole, rate = _gates(decay, beta, head, first, count, HEADS)
        key = _load(k + head // GROUP * KEY, k_stride, first, count, KEY)
        query = _load(q + head // GROUP * KEY, k_stride, first, count, KEY)
        held, since = state.to(key.dtype), tl.exp(decayed)[:, None]
        tl.store(_state(states, earlier + chunk, head, column, HEADS, KEY, VALUE, COLUMNS), held)
        wanted = (_load(v + own, v_stride, first, count, COLUMNS) - since * tl.dot(key, held)) * rate[:, None]
        new = tl.dot(
            _load(solved + head * _CHUNK, HEADS * _CHUNK, first, count, _CHUNK), wanted.to(key.dtype)
        )
        _store(written + own, HEADS * VALUE, first, count, new)
        within = _load(scores + head * _CHUNK, HEADS * _CHUNK, first, count, _CHUNK)
        result = tl.dot(within, new.to(key.dtype), tl.dot(query, held) * (since * scale))
        _store(out + own, HEADS * VALUE, first, count, result)
        left = (new * tl.exp(whole - decayed)[:, None]).to(key.dtype)
        state = tl.dot(tl.trans(key), left, state * tl.exp(whole))


@triton.jit
def _scan_backward(
    q, k, decay, beta, solved, scores, grad, wanted_grads, state_grads, spans, k_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The gradients of what T multiplies, and of the state that each chunk leaves."""
    head, column = tl.program_id(1), tl.program_id(0) * COLUMNS
    start, length, earlier = _row(spans)
    own, state, chunks = head * VALUE + column, tl.zeros([KEY, COLUMNS], tl.float32), tl.cdiv(length, _CHUNK)
    for turn in range(chunks):
        chunk = chunks - 1 - turn
        first, count = start + chunk * _CHUNK, length - chunk * _CHUNK
        decayed, whole, rate = _gates(decay, beta, head, first, count, HEADS)
        key = _load(k + head // GROUP * KEY, k_stride, first, count, KEY)
        query = _load(q + head // GROUP * KEY, k_stride, first, count, KEY)
        held, since = state.to(key.dtype), tl.exp(decayed)[:, None]
        tl.store(_state(state_grads, earlier + chunk, head, column, HEADS, KEY, VALUE, COLUMNS), held)
        incoming = _load(grad + own, HEADS * VALUE, first, count, COLUMNS)
        within = _load(scores + head * _CHUNK, HEADS * _CHUNK, first, count, _CHUNK)
        new = tl.dot(tl.trans(within), incoming, tl.dot(key, held) * tl.exp(whole - decayed)[:, None])
        inverse = _load(solved + head * _CHUNK, HEADS * _CHUNK, first, count, _CHUNK)
        wanted = tl.dot(tl.trans(inverse), new.to(key.dtype))
        _store(wanted_grads + own, HEADS * VALUE, first, count, wanted)
        state = tl.dot(tl.trans(query), (incoming * (since * scale)).to(key.dtype), state * tl.exp(whole))
        state = tl.dot(tl.trans(key), (wanted * (since * -rate[:, None])).to(key.dtype), state)


@triton.jit
def _gradients(
    q, k, v, decay, beta, written, states, grad, wanted_grads, state_grads, qk_grads, dv, d_decay, d_beta,
    spans, k_stride, v_stride, d_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`qk_grads` has a part of the sum for each of the value heads that share a key."""
    head = tl.program_id(0)
    start, length, earlier = _row(spans)
    first, count = start + tl.program_id(1) * _CHUNK, length - tl.program_id(1) * _CHUNK
    if count <= 0:
        return
    chunk = earlier + tl.program_id(1)
    decayed, whole, rate = _gates(decay, beta, head, first, count, HEADS)
    # A key has a gradient as it reads what came before it, and another as it writes for what comes after.
    query_grad = tl.zeros([_CHUNK, KEY], tl.float32)
    reading, writing = tl.zeros([_CHUNK, KEY], tl.float32), tl.zeros([_CHUNK, KEY], tl.float32)
    score_grad, lower_grad = tl.zeros([_CHUNK, _CHUNK], tl.float32), tl.zeros([_CHUNK, _CHUNK], tl.float32)
    rate_grad, carried = tl.zeros([_CHUNK], tl.float32), 0.0
    for column in range(0, VALUE, COLUMNS):
        own = head * VALUE + column
        incoming = _load(grad + own, HEADS * VALUE, first, count, COLUMNS)
        new = _load(written + own, HEADS * VALUE, first, count, COLUMNS)
        wanted = _load(wanted_grads + own, HEADS * VALUE, first, count, COLUMNS)
        state = tl.load(_state(states, chunk, head, column, HEADS, KEY, VALUE, COLUMNS))
        state_grad = tl.load(_state(state_grads, chunk, head, column, HEADS, KEY, VALUE, COLUMNS))
        query_grad = tl.dot(incoming, tl.trans(state), query_grad)
        reading = tl.dot(wanted, tl.trans(state), reading)
        writing = tl.dot(new, tl.trans(state_grad), writing)
        score_grad = tl.dot(incoming, tl.trans(new), score_grad)
        lower_grad = tl.dot(wanted, tl.trans(new), lower_grad)
        rate_grad += tl.sum(wanted.to(tl.float32) * _load(v + own, v_stride, first, count, COLUMNS), 1)
        carried += tl.sum(state.to(tl.float32) * state_grad)
        _store(dv + own, HEADS * VALUE, first, count, wanted * rate[:, None])

    key = _load(k + head // GROUP * KEY, k_stride, first, count, KEY)
    query = _load(q + head // GROUP * KEY, k_stride, first, count, KEY)
    fades, after = _between(decayed)
    since = tl.exp(decayed)[:, None]
    by_score, by_lower = (score_grad * fades * scale).to(key.dtype), tl.where(after, -lower_grad * fades, 0.0)
    query_grad = tl.dot(by_score, key, query_grad * (since * scale))
    width: tl.constexpr = HEADS // GROUP * KEY
    qk_grads += (head % GROUP).to(tl.int64) * d_stride + head // GROUP * KEY
    _store(qk_grads, 2 * width, first, count, query_grad)
    reading *= -since
    read = tl.sum(reading * key, 1) + tl.sum(by_lower * tl.dot(key, tl.trans(key)), 1)
    # Rounded once for both of its products, whose parts in the decay's gradient must cancel.
    by_lower = (by_lower * rate[:, None]).to(key.dtype)
    reading = tl.dot(by_lower, key, reading * rate[:, None])
    writing *= tl.exp(whole - decayed)[:, None]
    carried = carried * tl.exp(whole) + tl.sum(writing * key)
    writing = tl.dot(tl.trans(by_score), query, writing)
    writing = tl.dot(tl.trans(by_lower), key, writing)
    _store(qk_grads + width, 2 * width, first, count, reading + writing)
    # A token's decay is part of e for itself and for each later token.
    by_token = tl.sum(query_grad * query + (reading - writing) * key, 1)
    token = tl.arange(0, _CHUNK)
    place = (first + token) * HEADS + head
    tl.store(d_decay + place, tl.cumsum(by_token, 0, reverse=True) + carried, token < count)
    tl.store(d_beta + place, rate_grad + read, token < count)


class _Launch:
    """The grids and sizes that the four kernels share."""

    def __init__(self, k: Tensor, v: Tensor, batch: PackedBatch) -> None:
        (_, heads, value), key, rows = v.shape, k.shape[2], len(batch.lengths)
        is_wide = is_hopper(k.device) and not value % (2 * _COLUMNS)
        columns, chunks = (
            min(_COLUMNS * (1 + is_wide), value),
            [-(-length // CHUNK) for length in batch.lengths],
        )
        self.spans, self.states = batch.spans, (sum(chunks), heads, key, value)
        self.by_chunk, self.by_row = (heads, max(chunks), rows), (value // columns, heads, rows)
        self.sizes = key**-0.5, heads, heads // k.shape[1], key, value, columns
        # On Hopper, Triton 3.6 miscompiles the backward scan with one stage.
        self.options = {"num_stages": 2 if has_large_shared_memory(k.device) else 1}
        self.warps = 8 if is_wide else 4


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qk: Tensor, v: Tensor, decay: Tensor, beta: Tensor, batch: PackedBatch) -> Tensor:
        q, k = qk.chunk(2, dim=1)
        at = _Launch(k, v, batch)
        solved, scores = (k.new_empty((*v.shape[:2], CHUNK)) for _ in range(2))
        written, states, out = k.new_empty(v.shape), k.new_empty(at.states), k.new_empty(v.shape)
        _prepare[at.by_chunk](q, k, decay, beta, solved, scores, at.spans, k.stride(0), *at.sizes[:4])
        kept = q, k, v, decay, beta, solved, scores, written, states
        _scan[at.by_row](
            *kept, out, at.spans, k.stride(0), v.stride(0), *at.sizes, num_warps=at.warps, **at.options
        )
        ctx.save_for_backward(*kept)
        ctx.at = at
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (q, k, v, decay, beta, solved, scores, written, states), at = ctx.saved_tensors, ctx.at
        carried = grad.contiguous(), torch.empty_like(written), torch.empty_like(states)
        _scan_backward[at.by_row](
            q, k, decay, beta, solved, scores, *carried, at.spans, k.stride(0), *at.sizes,
            num_warps=at.warps, **at.options,
        )  # fmt: skip
        parts = k.new_empty((v.shape[1] // k.shape[1], len(k), 2 * k.shape[1], k.shape[2]))
        others = [x.new_empty(x.shape) for x in (v, decay, beta)]
        _gradients[at.by_chunk](
            q, k, v, decay, beta, written, states, *carried, parts, *others,
            at.spans, k.stride(0), v.stride(0), parts.stride(0), *at.sizes, num_warps=8, **at.options,
        )  # fmt: skip
        return reduce(torch.add, parts.unbind()), *others, None


def _takes(key_dim: int, value_dim: int) -> bool:
    return key_dim in (16, 32, 64, 128) and (value_dim == 16 or value_dim % _COLUMNS == 0)


def delta_rule(qk: Tensor, v: Tensor, decay: Tensor, beta: Tensor, batch: PackedBatch) -> Tensor:
    """A token's heads lie side by side."""
    if not _takes(qk.shape[2], v.shape[2]):
        return plain.delta_rule(qk, v, decay, beta, batch)
    return _DeltaRule.apply(qk, v, decay.contiguous(), beta.contiguous(), batch)
