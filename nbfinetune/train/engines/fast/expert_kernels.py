"""The passes between a mixture's grouped products, in Triton. plain.py says what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbfinetune.train.engines.fast.plain import Gating, Routes
from nbfinetune.train.engines.fast.swiglu_kernels import opening, swiglu_gradients

_BLOCK = 1024


@triton.jit
def _halves(row, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        column = 2 * start + tl.arange(0, 2 * BLOCK)
        gate, up = tl.split(tl.reshape(tl.load(row + column, column < 2 * WIDTH, 0.0), [BLOCK, 2]))
    else:
        column = start + tl.arange(0, BLOCK)
        gate, up = (
            tl.load(row + column, column < WIDTH, 0.0),
            tl.load(row + WIDTH + column, column < WIDTH, 0.0),
        )
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_halves(row, start, gate, up, WIDTH: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        column = 2 * start + tl.arange(0, 2 * BLOCK)
        tl.store(row + column, tl.interleave(gate, up), column < 2 * WIDTH)
    else:
        column = start + tl.arange(0, BLOCK)
        tl.store(row + column, gate, column < WIDTH)
        tl.store(row + WIDTH + column, up, column < WIDTH)


@triton.jit
def _gate_experts(
    gate_up, term, bias, chosen, order, weights, out,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    gate, up = _halves(gate_up + row * 2 * WIDTH, start, WIDTH, BLOCK, LIMIT > 0)
    if term is not None:
        more_gate, more_up = _halves(term + row * 2 * WIDTH, start, WIDTH, BLOCK, LIMIT > 0)
        gate, up = gate + more_gate, up + more_up
    if bias is not None:
        own = bias + tl.load(chosen + row).to(tl.int64) * 2 * WIDTH
        more_gate, more_up = _halves(own, start, WIDTH, BLOCK, LIMIT > 0)
        gate, up = gate + more_gate, up + more_up
    if term is not None or bias is not None:
        _store_halves(gate_up + row * 2 * WIDTH, start, gate, up, WIDTH, BLOCK, LIMIT > 0)
    if LIMIT > 0:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
    weight, column = tl.load(weights + tl.load(order + row)).to(tl.float32), start + tl.arange(0, BLOCK)
    tl.store(out + row * WIDTH + column, gate * opening(gate * ALPHA, GELU) * up * weight, column < WIDTH)


@triton.jit
def _gate_experts_backward(
    grad, term, gate_up, order, weights, weight_grads,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column, slot = start + tl.arange(0, BLOCK), tl.load(order + row)
    incoming = tl.load(grad + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    if term is not None:
        incoming += tl.load(term + row * WIDTH + column, column < WIDTH, 0.0)
    gate, up = _halves(gate_up + row * 2 * WIDTH, start, WIDTH, BLOCK, LIMIT > 0)
    weight = tl.load(weights + slot).to(tl.float32)
    if LIMIT > 0:
        held_gate, held_up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        active, gate_grad, up_grad = swiglu_gradients(held_gate * ALPHA, held_up + 1, incoming * weight, GELU)
        active, gate_grad = active / ALPHA, tl.where(held_gate == gate, gate_grad, 0.0)
        up_grad = tl.where(held_up == up, up_grad / ALPHA, 0.0)
    else:
        active, gate_grad, up_grad = swiglu_gradients(gate, up, incoming * weight, GELU)
    tl.store(weight_grads + slot * tl.num_programs(1) + tl.program_id(1), tl.sum(incoming * active))
    _store_halves(gate_up + row * 2 * WIDTH, start, gate_grad, up_grad, WIDTH, BLOCK, LIMIT > 0)
    tl.store(grad + row * WIDTH + column, active * weight, column < WIDTH)


def gate_experts(
    gate_up: Tensor, term: Tensor | None, bias: Tensor | None, routes: Routes, weights: Tensor, gating: Gating
) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width))
    _gate_experts[(rows, -(-width // _BLOCK))](
        gate_up, term, bias, routes.chosen, routes.order, weights, out, width, _BLOCK, *gating
    )
    return out


def gate_experts_backward(
    grad: Tensor, term: Tensor | None, gate_up: Tensor, routes: Routes, weights: Tensor, gating: Gating
) -> Tensor:
    rows, width = grad.shape
    parts = grad.new_empty((rows, -(-width // _BLOCK)), dtype=torch.float32)
    _gate_experts_backward[tuple(parts.shape)](
        grad, term, gate_up, routes.order, weights, parts, width, _BLOCK, *gating
    )
    return parts.sum(1).view_as(weights)


@triton.jit
def _sum_experts(y, term, inverse, out, WIDTH: tl.constexpr, EACH: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(EACH):
        place = tl.load(inverse + token * EACH + slot) * WIDTH + column
        total += tl.load(y + place, column < WIDTH, 0.0)
        if term is not None:
            total += tl.load(term + place, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def sum_experts(y: Tensor, term: Tensor | None, routes: Routes) -> Tensor:
    (tokens, each), width = routes.inverse.shape, y.shape[1]
    out = y.new_empty((tokens, width))
    _sum_experts[(tokens, -(-width // _BLOCK))](y, term, routes.inverse, out, width, each, _BLOCK)
    return out
