"""The step's operations in plain torch. The CPU uses these, and each GPU kernel is tested against them.

Tensors are (tokens, width), with any stride between tokens. Results go into `out`, or in place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nbfinetune.model.row_attention import by_scores
from nbfinetune.train.engines.fast.batch import PackedBatch

FP8_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _split(x: Tensor, width: int) -> Tensor:
    return x.unflatten(1, (-1, width))


class Term(NamedTuple):
    """An adapter's term `thin @ b.T`, still to be added to a product. Both tensors are contiguous.

    But while generating, `thin` is the product's own last columns.
    """

    thin: Tensor
    b: Tensor

    @property
    def rank(self) -> int:
        return self.b.shape[1]


def add(y: Tensor, term: Term | None, residual: Tensor | None = None) -> Tensor:
    """Adds `term` to `y`, and then `residual`."""
    if term is not None:
        y.addmm_(term.thin, term.b.T)
    return y if residual is None else y.add_(residual)


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, offset: float = 0.0) -> Tensor:
    """RMS-normalises `x` in groups as wide as `weight`, times `offset + weight`. Returns 1 / RMS."""
    groups = _split(x, len(weight)).float()
    scale = groups.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    out.copy_((groups * scale).mul_(weight.float() + offset).flatten(1))
    return scale


def norm_backward(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    out: Tensor,
    offset: float = 0.0,
) -> None:
    """The gradient of the norm's input, plus `residual`, which reached that input by the other road."""
    normed = _split(x, len(weight)) * scale
    weighted = _split(grad, len(weight)).float() * (weight.float() + offset)
    along = (weighted * normed).mean(-1, keepdim=True)
    result = weighted.addcmul_(normed, along, value=-1).mul_(scale).flatten(1)
    out.copy_(result if residual is None else result.add_(residual))


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, head_dim: int, backward: bool) -> None:
    """Rotary position embedding. It may cover only the first part of each head."""
    half = cos.shape[1] // 2
    cos, sin = cos[:, None, :half], sin[:, None, :half] * (-1 if backward else 1)
    first, second = _split(heads, head_dim)[..., :half], _split(heads, head_dim)[..., half : 2 * half]
    new_first, new_second = first * cos - second * sin, second * cos + first * sin
    first.copy_(new_first)
    second.copy_(new_second)


def add_and_rotate(
    qkv: Tensor,
    term: Term | None,
    cos: Tensor,
    sin: Tensor,
    head_dim: int,
    qk_width: int,
    rotate: Callable = rotate,
) -> None:
    rotate(add(qkv, term)[:, :qk_width], cos, sin, head_dim, False)


class HeadSizes(NamedTuple):
    queries: int
    keys: int
    dim: int
    weights: list[Tensor]
    """Of the norms of Q and K, if there are any."""
    eps: float


def few_token_product(x: Tensor, weights: Tensor, in_parts: bool) -> Tensor:
    """This and the next three are for generating.

    `in_parts`, the result may be a stack of partial sums, for the same module's `add_and_norm`.
    """
    return x @ weights.T


def finish_qkv(y: Tensor, term: Term | None, cos: Tensor, sin: Tensor, heads: HeadSizes) -> None:
    qk = add(y, term)[:, : (heads.queries + heads.keys) * heads.dim]
    for weight, part in zip(heads.weights, qk.tensor_split([heads.queries * heads.dim], 1), strict=False):
        norm(part, weight, heads.eps, part)
    rotate(qk, cos, sin, heads.dim, False)


def add_and_norm(
    y: Tensor, term: Term | None, stream: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The new residual stream, and its norm."""
    stream, normed = add(y, term) + stream, torch.empty_like(stream)
    norm(stream, weight, eps, normed)
    return stream, normed


def add_and_swiglu(y: Tensor, term: Term | None) -> Tensor:
    gate, up = add(y, term).chunk(2, dim=1)
    return functional.silu(gate).mul_(up)


class HeadSteps(NamedTuple):
    """What a layer does to each head. With `eps` there is an RMS norm, times `offset + weight` if given."""

    weight: Tensor | None = None
    eps: float | None = None
    offset: float = 0.0
    angles: tuple[Tensor, Tensor] | None = None
    """The cosines and sines of a rotation after that, as (tokens, pairs of columns)."""


def finish_heads(x: Tensor, steps: HeadSteps, gate: Tensor | None = None) -> Tensor:
    """Of (tokens, heads, head_dim), under autograd. A norm with no rotation may be times SiLU of `gate`."""
    y = x.float()
    if steps.eps is not None:
        weight = None if steps.weight is None else steps.weight.float() + steps.offset
        y = functional.rms_norm(y, y.shape[2:], weight, steps.eps)
    if steps.angles:
        cos, sin = (each[:, None] for each in steps.angles)
        first, second, rest = y.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
        y = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)
    return (y if gate is None else y * functional.silu(gate)).to(x.dtype)


def activation(gate: Tensor, gelu: bool) -> Tensor:
    return functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)


def swiglu(gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
    gate, up = gate_up.chunk(2, dim=1)
    torch.mul(activation(gate, gelu), up, out=out)


def swiglu_backward(grad: Tensor, gate_up: Tensor, gelu: bool = False) -> None:
    """Replaces `gate_up` with its gradient."""
    gate, up = gate_up.chunk(2, dim=1)
    through = (
        partial(torch.ops.aten.gelu_backward, approximate="tanh") if gelu else torch.ops.aten.silu_backward
    )
    gate_grad = through(grad * up, gate)
    torch.mul(activation(gate, gelu), grad, out=up)
    gate.copy_(gate_grad)


def swiglu_with_adapters(
    gate_up: Tensor, term: Term, down_a: Tensor, out: Tensor, gelu: bool = False, swiglu: Callable = swiglu
) -> Tensor:
    """SwiGLU of `gate_up` plus `term`. Returns the thin product of the adapter that follows.

    It leaves `gate_up` as the same module's `swiglu_backward_with_adapters` wants it: with or without `term`.
    """
    swiglu(add(gate_up, term), out, gelu)
    return out @ down_a.T


class MlpAdapters(NamedTuple):
    """The adapters' products that read one of SwiGLU's tensors. projections.Folded explains the names."""

    thin: Tensor
    b: Tensor
    """These two are gate and up's `Term`."""
    down_thin_grad: Tensor
    thin_grad: Tensor
    """This one and the next two are results."""
    b_grad: Tensor
    down_a_grad: Tensor


def swiglu_backward_with_adapters(
    grad: Tensor,
    gate_up: Tensor,
    adapters: MlpAdapters,
    gelu: bool = False,
    swiglu: Callable = swiglu,
    swiglu_backward: Callable = swiglu_backward,
) -> None:
    """It makes SwiGLU's result again, which therefore need not be kept."""
    active = grad.new_empty(grad.shape)
    swiglu(gate_up, active, gelu)
    swiglu_backward(grad, gate_up, gelu)
    torch.mm(gate_up, adapters.b, out=adapters.thin_grad)
    torch.mm(gate_up.T, adapters.thin, out=adapters.b_grad)
    torch.mm(adapters.down_thin_grad.T, active, out=adapters.down_a_grad)


class Routes(NamedTuple):
    """A token is copied for each of its experts, and the copies are sorted by expert."""

    chosen: Tensor
    """Each copy's expert ..."""
    ends: Tensor
    """... and where each expert's copies end."""
    order: Tensor
    """Each copy's place in the router's choices, flattened ..."""
    tokens: Tensor
    """... and its token."""
    inverse: Tensor
    """The copy of each of the router's choices, as (tokens, choices)."""


class Gating(NamedTuple):
    """With a `limit` it is gpt-oss's: gate and up take turns, both are clamped, and 1 is added to up."""

    gelu: bool = False
    alpha: float = 1.0
    limit: float = 0.0


def gated(gate_up: Tensor, gating: Gating) -> Tensor:
    if not gating.limit:
        gate, up = gate_up.chunk(2, dim=1)
        return activation(gate, gating.gelu) * up
    gate, up = gate_up[:, ::2].clamp(max=gating.limit), gate_up[:, 1::2].clamp(-gating.limit, gating.limit)
    return gate * (gate * gating.alpha).sigmoid() * (up + 1)


def gate_experts(
    gate_up: Tensor, term: Tensor | None, bias: Tensor | None, routes: Routes, weights: Tensor, gating: Gating
) -> Tensor:
    """Adds `term` and its expert's bias to each copy. Returns its activation, times the router's weight."""
    if term is not None:
        gate_up += term
    if bias is not None:
        gate_up += bias[routes.chosen.long()]
    return gated(gate_up, gating).mul_(weights.flatten()[routes.order, None])


def gate_experts_backward(
    grad: Tensor, term: Tensor | None, gate_up: Tensor, routes: Routes, weights: Tensor, gating: Gating
) -> Tensor:
    """Replaces `gate_up` with its gradient, and `grad` with the forward result. Returns that of `weights`."""
    leaves = [x.detach().requires_grad_() for x in (gate_up, weights)]
    with torch.enable_grad():
        active = (gated(leaves[0], gating) * leaves[1].flatten()[routes.order, None]).to(grad.dtype)
    gate_up_grad, weights_grad = torch.autograd.grad(active, leaves, grad if term is None else grad + term)
    gate_up.copy_(gate_up_grad)
    grad.copy_(active)
    return weights_grad


def sum_experts(y: Tensor, term: Tensor | None, routes: Routes) -> Tensor:
    """For each token, the sum of its copies in `y` and in `term`."""
    return (y if term is None else y.add_(term))[routes.inverse].sum(1)


class Heads(NamedTuple):
    """How a layer attends."""

    dim: int
    window: int | None = None
    scale: float | None = None
    sinks: Tensor | None = None


def attend_to_row(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
    """Causal attention, on tensors of (1, heads, tokens, head_dim)."""
    length, scale = q.shape[2], heads.scale or heads.dim**-0.5
    window = min(heads.window or length, length)
    if q.is_cuda or heads.sinks is not None:  # of the GPU's kernels only flash attention takes shared keys
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if window == length and heads.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    seen = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - window)
    if heads.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return by_scores(q * scale, k, v, seen, 0.0, None, heads.sinks.view(1, -1, 1, 1))


def attention(q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, heads: Heads, out: Tensor) -> Any:
    """Causal attention within each row. Returns what `attention_backward` needs."""
    graphs = []
    for *row, row_out in zip(*(x.split(batch.lengths) for x in (q, k, v, out)), strict=True):
        inputs = [_split(x, heads.dim).transpose(0, 1)[None].detach().requires_grad_() for x in row]
        with torch.enable_grad():
            result = attend_to_row(inputs[0], inputs[1], inputs[2], heads)
        _split(row_out, heads.dim).copy_(result.detach()[0].transpose(0, 1))
        graphs.append((result, inputs))
    return graphs


def attention_backward(
    grad: Tensor, saved: Any, batch: PackedBatch, heads: Heads, outs: tuple[Tensor, Tensor, Tensor]
) -> None:
    for (result, inputs), row_grad, *row_outs in zip(
        saved, *(x.split(batch.lengths) for x in (grad, *outs)), strict=True
    ):
        grads = torch.autograd.grad(result, inputs, _split(row_grad, heads.dim).transpose(0, 1)[None])
        for row_out, row_result in zip(row_outs, grads, strict=True):
            _split(row_out, heads.dim).copy_(row_result[0].transpose(0, 1))


def convolve(x: Tensor, weight: Tensor, positions: Tensor, silu: bool) -> Tensor:
    """A causal convolution of each column by itself, within each row. `weight` is (width, taps).

    This and `delta_rule` are also under autograd.
    """
    exact, taps = x.float(), weight.float().T.flip(0)
    y = exact * taps[0]
    for back in range(1, min(len(taps), len(x))):
        y[back:] += (exact[:-back] * (positions[back:, None] >= back)) * taps[back]
    return (functional.silu(y) if silu else y).to(x.dtype)


def delta_rule(qk: Tensor, v: Tensor, decay: Tensor, beta: Tensor, batch: PackedBatch) -> Tensor:
    """The gated delta rule within each row, by Transformers' own function.

    The first two are (tokens, heads, head_dim). `qk` has the queries' heads and then the keys', which value
    heads may share. `decay` is a logarithm.
    """
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in qk.chunk(2, dim=1))
    rows = zip(*(x[None].split(batch.lengths, dim=1) for x in (q, k, v, decay, beta)), strict=True)
    with torch.autocast(q.device.type, enabled=False):
        return torch.cat([torch_chunk_gated_delta_rule(*row)[0][0] for row in rows])


def cross_entropy(
    logits: Tensor, targets: Tensor, weight: float, scale: float = 1.0, cap: float | None = None
) -> Tensor:
    """Each token's loss. Replaces `logits` with the gradient of `weight` times their sum.

    Logits are multiplied by `scale`, and then squeezed into -cap to cap by tanh.
    """
    exact = logits.float() if scale == 1 else logits.float().mul_(scale)
    if cap:
        slope = 1 - exact.div_(cap).tanh_().square()
        exact *= cap
    exact -= exact.amax(1, keepdim=True)
    chosen, weight = exact.gather(1, targets[:, None]), weight * scale
    total = exact.exp_().sum(1, keepdim=True)
    exact.mul_(weight / total).scatter_add_(1, targets[:, None], torch.full_like(chosen, -weight))
    logits.copy_(exact.mul_(slope) if cap else exact)
    return (total.log() - chosen)[:, 0]


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in 8 bits, and as a column what each must be multiplied by."""
    scales = x.abs().amax(1, keepdim=True).float().clamp_(min=1e-20) / FP8_LARGEST
    return (x / scales).to(torch.float8_e4m3fn), scales


def fp8_product(x: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], out: Tensor) -> Tensor:
    """`x @ weight.T`, of two results of `to_fp8`."""
    return out.copy_((x[0].float() @ weight[0].float().T).mul_(x[1]).mul_(weight[1].T))


def dequantize(weight: Any, out: Tensor) -> None:
    """`weight` is bitsandbytes' 4-bit parameter."""
    from bitsandbytes.functional import dequantize_4bit

    out.copy_(dequantize_4bit(weight.data, weight.quant_state))


def copier(blocks: list[tuple[Tensor, Tensor, float]], add: bool) -> Callable[[], None]:
    """A function that sets each block's target to, or adds to it, its source times its factor."""

    def copy() -> None:
        for source, target, factor in blocks:
            if add:
                target.add_(source, alpha=factor)
            else:
                target.copy_(source * factor)

    return copy
