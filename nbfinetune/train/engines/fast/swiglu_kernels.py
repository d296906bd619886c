"""SwiGLU in Triton. Its tensors are the widest in a layer, so its passes also serve the adapters.

With `gelu` it is GeGLU, by the tanh formula.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.plain import MlpAdapters, Term
from nbfinetune.train.engines.fast.term_kernels import add

_LOG2_E = tl.constexpr(math.log2(math.e))
_LINEAR, _CUBIC = (tl.constexpr(factor * math.sqrt(8 / math.pi)) for factor in (1, 0.044715))  # of GELU
_BLOCK = 1024
# The tiles of the kernels with adapters, and the turns of a forward program: the quickest on an H100.
_FORWARD_TOKENS, _FORWARD_COLUMNS, _FORWARD_TURNS = 64, 64, 4
_TOKENS, _COLUMNS = 16, 128
_PROGRAMS = 264  # two on each multiprocessor of a large GPU
_FUSED_RANKS = (16, 32)  # with more, the sums no longer fit in registers


@triton.jit
def _sigmoid(x):
    """In under half the instructions of tl.sigmoid, whose division and exponential mind subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def opening(gate, GELU: tl.constexpr):
    """What the activation multiplies its input by."""
    return _sigmoid(gate * (_LINEAR + _CUBIC * gate * gate)) if GELU else _sigmoid(gate)


@triton.jit
def _swiglu(
    gate_up, other, stride, other_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, place = column < WIDTH, gate_up + token * stride + column
    gate, up = tl.load(place, inside).to(tl.float32), tl.load(place + WIDTH, inside).to(tl.float32)
    if BACKWARD:
        _, gate_grad, up_grad = swiglu_gradients(
            gate, up, tl.load(other + token * other_stride + column, inside), GELU
        )
        tl.store(place, gate_grad, inside)
        tl.store(place + WIDTH, up_grad, inside)
    else:
        tl.store(other + token * other_stride + column, gate * opening(gate, GELU) * up, inside)


@triton.jit
def swiglu_gradients(gate, up, grad, GELU: tl.constexpr):
    """SwiGLU's result again, and the gradients of its inputs."""
    share = opening(gate, GELU)
    active = gate * share
    slope = active * (1 - share)
    if GELU:
        slope *= _LINEAR + 3 * _CUBIC * gate * gate
    return active * up, grad * up * (share + slope), grad * active


def _run(gate_up: Tensor, other: Tensor, backward: bool, gelu: bool) -> None:
    tokens, width = other.shape
    _swiglu[(tokens * -(-width // _BLOCK),)](
        gate_up, other, gate_up.stride(0), other.stride(0), width, _BLOCK, backward, gelu
    )


def swiglu(gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
    _run(gate_up, out, backward=False, gelu=gelu)


def swiglu_backward(grad: Tensor, gate_up: Tensor, gelu: bool = False) -> None:
    _run(gate_up, grad, backward=True, gelu=gelu)


def _can_fuse(width: int, rank: int, down_rank: int) -> bool:
    """Then `gate_up` is kept without its term, and both passes add it: that is quicker than to store it."""
    return width % _COLUMNS == 0 and rank in _FUSED_RANKS and down_rank in _FUSED_RANKS


@triton.jit(do_not_specialize=["tokens"])
def _forward_with_adapters(
    gate_up, thin, b, down_a, out, down_thins, tokens, stride, a_stride, out_stride,
    WIDTH: tl.constexpr, RANK: tl.constexpr, DOWN_RANK: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    block, group, groups = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    rank, down_rank = tl.arange(0, RANK), tl.arange(0, DOWN_RANK)[None, :]
    gate_b = tl.load(b + column[None, :] * RANK + rank[:, None])
    up_b = tl.load(b + (WIDTH + column[None, :]) * RANK + rank[:, None])
    a = tl.load(down_a + down_rank * a_stride + column[:, None])
    for first in tl.range(group * TOKENS, tokens, groups * TOKENS, num_stages=3):
        token = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        inside, place = token < tokens, gate_up + token * stride + column[None, :]
        own_thin = tl.load(thin + token * RANK + rank[None, :], inside, 0.0)
        gate, up = tl.load(place, inside, 0.0), tl.load(place + WIDTH, inside, 0.0)
        gate = (gate + tl.dot(own_thin, gate_b).to(up.dtype)).to(tl.float32)
        up += tl.dot(own_thin, up_b).to(up.dtype)
        active = (gate * opening(gate, GELU) * up).to(up.dtype)
        tl.store(out + token * out_stride + column[None, :], active, inside)
        tl.store(down_thins + (block * tokens + token) * DOWN_RANK + down_rank, tl.dot(active, a), inside)


def swiglu_with_adapters(
    gate_up: Tensor, term: Term, down_a: Tensor, out: Tensor, gelu: bool = False
) -> Tensor:
    (tokens, width), down_rank = out.shape, len(down_a)
    if not _can_fuse(width, term.rank, down_rank):
        swiglu(add(gate_up, term), out, gelu)
        return out @ down_a.T
    parts = out.new_empty((width // _FORWARD_COLUMNS, tokens, down_rank))
    _forward_with_adapters[(len(parts), -(-tokens // (_FORWARD_TOKENS * _FORWARD_TURNS)))](
        gate_up, *term, down_a, out, parts, tokens, gate_up.stride(0), down_a.stride(0), out.stride(0),
        width, term.rank, down_rank, _FORWARD_TOKENS, _FORWARD_COLUMNS, gelu,
    )  # fmt: skip
    return parts.sum(0)


@triton.jit
def _load_tile(grad, gate_up, grad_stride, stride, token, tokens, column, WIDTH: tl.constexpr):
    inside, place = token < tokens, gate_up + token * stride + column[None, :]
    incoming = tl.load(grad + token * grad_stride + column[None, :], inside, 0.0)
    return tl.load(place, inside, 0.0), tl.load(place + WIDTH, inside, 0.0), incoming


@triton.jit(do_not_specialize=["tokens"])
def _backward_with_adapters(
    grad, gate_up, down_thin_grad, thin, b, thin_grads, b_grads, a_grads, tokens,
    grad_stride, stride, down_stride,
    WIDTH: tl.constexpr, RANK: tl.constexpr, DOWN_RANK: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    """A program has some columns of some tokens, so it leaves parts of sums, which the caller adds up."""
    block, group, groups = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    rank, down_rank = tl.arange(0, RANK)[None, :], tl.arange(0, DOWN_RANK)[None, :]
    gate_b = tl.load(b + column[:, None] * RANK + rank)
    up_b = tl.load(b + (WIDTH + column[:, None]) * RANK + rank)
    gate_b_grad, up_b_grad = tl.zeros([COLUMNS, RANK], tl.float32), tl.zeros([COLUMNS, RANK], tl.float32)
    a_grad = tl.zeros([COLUMNS, DOWN_RANK], tl.float32)
    step = groups * TOKENS
    token = (group * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    ahead = _load_tile(grad, gate_up, grad_stride, stride, token, tokens, column, WIDTH)
    for first in tl.range(group * TOKENS, tokens, step, num_stages=4):
        token = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        inside, place = token < tokens, gate_up + token * stride + column[None, :]
        # Triton does not load ahead what goes into products in two layouts, so we do.
        gate, up, incoming = ahead
        ahead = _load_tile(grad, gate_up, grad_stride, stride, token + step, tokens, column, WIDTH)
        own_thin = tl.load(thin + token * RANK + rank, inside, 0.0)
        down = tl.load(down_thin_grad + token * down_stride + down_rank, inside, 0.0)
        gate += tl.trans(tl.dot(gate_b, tl.trans(own_thin)).to(gate.dtype))
        up += tl.trans(tl.dot(up_b, tl.trans(own_thin)).to(up.dtype))
        active, gate_grad, up_grad = swiglu_gradients(gate.to(tl.float32), up.to(tl.float32), incoming, GELU)
        gate_grad, up_grad = gate_grad.to(incoming.dtype), up_grad.to(incoming.dtype)
        tl.store(place, gate_grad, inside)
        tl.store(place + WIDTH, up_grad, inside)
        gate_b_grad = tl.dot(tl.trans(gate_grad), own_thin, gate_b_grad)
        up_b_grad = tl.dot(tl.trans(up_grad), own_thin, up_b_grad)
        a_grad = tl.dot(tl.trans(active.to(incoming.dtype)), down, a_grad)
        thin_grad = tl.dot(up_grad, up_b, tl.dot(gate_grad, gate_b))
        tl.store(thin_grads + (block * tokens + token) * RANK + rank, thin_grad, inside)
    b_place = b_grads + (group * 2 * WIDTH + column[:, None]) * RANK + rank
    tl.store(b_place, gate_b_grad)
    tl.store(b_place + WIDTH * RANK, up_b_grad)
    tl.store(a_grads + (group * DOWN_RANK + down_rank) * WIDTH + column[:, None], a_grad)


@functools.cache
def _token_groups(blocks: int) -> int:
    """Programs run in waves, and the last should be full. Each further group leaves more sums to add."""
    return min(
        range(1, 17), key=lambda groups: -(-blocks * groups // _PROGRAMS) / groups * (1 + groups / 100)
    )


def swiglu_backward_with_adapters(
    grad: Tensor, gate_up: Tensor, adapters: MlpAdapters, gelu: bool = False
) -> None:
    (tokens, width), rank, down_rank = grad.shape, adapters.thin.shape[1], adapters.down_thin_grad.shape[1]
    if not _can_fuse(width, rank, down_rank):
        plain.swiglu_backward_with_adapters(grad, gate_up, adapters, gelu, swiglu, swiglu_backward)
        return
    blocks = width // _COLUMNS
    groups = _token_groups(blocks)
    shapes = (blocks, tokens, rank), (groups, 2 * width, rank), (groups, down_rank, width)
    parts = [grad.new_empty(shape) for shape in shapes]
    strided = grad, gate_up, adapters.down_thin_grad
    _backward_with_adapters[(blocks, groups)](
        *strided, adapters.thin, adapters.b, *parts, tokens, *(tensor.stride(0) for tensor in strided),
        width, rank, down_rank, _TOKENS, _COLUMNS, gelu,
    )  # fmt: skip
    for part, out in zip(parts, (adapters.thin_grad, adapters.b_grad, adapters.down_a_grad), strict=True):
        torch.sum(part, 0, out=out)
