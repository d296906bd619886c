"""One decoder layer of a Llama, Mistral, Phi-3 or Qwen model, forward and backward."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nbfinetune.inference.slots import Attend
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import tree_attention
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.plain import Heads, HeadSizes
from nbfinetune.train.engines.fast.projections import Buffers, projection


@dataclass(frozen=True)
class Positions:
    batch: PackedBatch
    cos: Tensor
    sin: Tensor
    tile: int = 0
    """If not 0, the tokens that an MLP takes at a time."""


def linear_groups(layer: Any) -> list[list[nn.Module]]:
    """The layer's linear modules, grouped by their input. Phi-3 stores two of the groups fused."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = (
        [attention.qkv_proj]
        if hasattr(attention, "qkv_proj")
        else [attention.q_proj, attention.k_proj, attention.v_proj]
    )
    gate_up = [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]
    return [qkv, [attention.o_proj], gate_up, [mlp.down_proj]]


class Norm:
    def __init__(self, module: Any, buffers: Buffers) -> None:
        self.weight, self.eps, self._buffers = module.weight, module.variance_epsilon, buffers
        self.trained = self.weight.requires_grad

    def forward(self, x: Tensor, out: Tensor | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The norm of `x`, and what `backward` needs."""
        out = self._buffers.new(*x.shape) if out is None else out
        return out, (x, self._buffers.ops.norm(x, self.weight, self.eps, out))

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, Tensor], residual: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        x, scale = saved
        if self.trained:
            groups = (-1, len(self.weight))
            self.weight.grad += (x.unflatten(1, groups) * scale).mul_(grad.unflatten(1, groups)).sum((0, 1))
        out = self._buffers.new(*grad.shape) if out is None else out
        self._buffers.ops.norm_backward(grad, x, scale, self.weight, residual, out)
        return out


class Layer:
    def __init__(self, layer: Any, config: Any, buffers: Buffers, device: Device, is_last: bool) -> None:
        """After the last layer's attention only the tokens that predict something matter, and go on."""
        self._is_last, self._device = is_last, device
        attention, self._buffers, self.module = layer.self_attn, buffers, layer
        self.projections = [projection(group, buffers) for group in linear_groups(layer)]
        self._qkv, self._out, self._gate_up, self._down = self.projections
        self._mlp_as_one = self._gate_up.has_adapter and self._down.has_adapter
        self.first_norm, self._second_norm = (
            Norm(layer.input_layernorm, buffers),
            Norm(layer.post_attention_layernorm, buffers),
        )
        self._head_norms = [
            Norm(getattr(attention, name), buffers)
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._head_dim = attention.head_dim
        self._q, self._k = (
            heads * self._head_dim for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
        self._head_sizes = HeadSizes(
            config.num_attention_heads,
            config.num_key_value_heads,
            self._head_dim,
            [norm.weight for norm in self._head_norms],
            config.rms_norm_eps,
        )
        # Qwen sets a window layer by layer, Mistral and Phi-3 for the whole model, and Llama has none.
        whole_model = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
        self._heads = Heads(self._head_dim, getattr(attention, "sliding_window", whole_model))
        self._has_dropout = any(isinstance(module, nn.Dropout) and module.p > 0 for module in layer.modules())

    def dropout_state(self) -> dict[str, Any] | None:
        return self._device.rng_state() if self._has_dropout else None

    def dropping_as_at(self, state: dict[str, Any] | None) -> AbstractContextManager:
        """What is recomputed must drop the same values again."""
        return self._device.fork_rng(state) if state else nullcontext()

    def forward(self, stream: Tensor, at: Positions, need_output: bool = True) -> tuple[Any, dict[str, Any]]:
        """Returns the residual stream after this layer, and what `backward` needs."""
        ops, new, tokens = self._buffers.ops, self._buffers.new, stream.shape[0]
        saved: dict[str, Any] = {}
        q, k, v = self._heads_of(stream, at.cos, at.sin, saved)
        attended = q.new_empty((tokens, self._q))
        saved["attention"] = (tree_attention if at.batch.tree else ops).attention(
            q, k, v, at.batch, self._heads, attended
        )
        if self._is_last:
            stream, tokens = stream[at.batch.predicting], len(at.batch.predicting)
            attended = new(tokens, self._q).copy_(attended[at.batch.predicting])
        delta, term, saved["out"] = self._out.forward(attended)
        stream = ops.add(delta, term, stream)

        output, saved["mlp"] = (
            self._tiled_mlp(stream, at.tile, need_output) if at.tile else self._mlp(stream, need_output)
        )
        return output, saved

    def next_tokens(
        self, x: Tensor, stream: Tensor, angles: list[Tensor], attend: Attend, after: Norm
    ) -> tuple[Tensor, Tensor]:
        """For generating. `x` is the stream's first norm. Returns the new stream, and its norm by `after`."""
        ops, heads, norm = self._buffers.ops, self._head_sizes, self._second_norm
        qkv, term = self._qkv.in_one_product(x)
        ops.finish_qkv(qkv, term, *angles, heads)
        q, k, v = qkv.unflatten(1, (-1, heads.dim)).split([heads.queries, heads.keys, heads.keys], 1)
        attended = attend(self.module.self_attn, q, k, v, self._heads.window).flatten(1).to(stream.dtype)
        delta, term = self._out.in_one_product(attended.contiguous(), in_parts=True)
        stream, x = ops.add_and_norm(delta, term, stream, norm.weight, norm.eps)
        active = ops.add_and_swiglu(*self._gate_up.in_one_product(x))
        delta, term = self._down.in_one_product(active, in_parts=True)
        return ops.add_and_norm(delta, term, stream, after.weight, after.eps)

    def _heads_of(
        self, stream: Tensor, cos: Tensor, sin: Tensor, saved: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        """Q, K and V, ready for attention."""
        ops = self._buffers.ops
        x, saved["first_norm"] = self.first_norm.forward(stream)
        qkv, term, saved["qkv"] = self._qkv.forward(x)
        qk, v = qkv.split_with_sizes([self._q + self._k, self._k], 1)
        if self._head_norms:
            ops.add(qkv, term)
            raw, qk = self._q_and_k(qk), self._buffers.new(*qk.shape)
            parts = zip(self._head_norms, raw, self._q_and_k(qk), strict=True)
            saved["head_norms"] = [norm.forward(heads, out)[1] for norm, heads, out in parts]
            ops.rotate(qk, cos, sin, self._head_dim, False)
        else:
            ops.add_and_rotate(qkv, term, cos, sin, self._head_dim, self._q + self._k)
        return *self._q_and_k(qk), v

    def _mlp(self, stream: Tensor, need_output: bool) -> tuple[Any, dict[str, Any]]:
        ops, saved = self._buffers.ops, dict[str, Any]()
        x, saved["norm"] = self._second_norm.forward(stream)
        if self._mlp_as_one:
            delta, term, saved["whole"] = self._gate_up.mlp_forward(self._down, x, need_output)
        else:
            saved["gated"], term, saved["gate_up"] = self._gate_up.forward(x)
            active = self._buffers.new(len(x), saved["gated"].shape[1] // 2)
            ops.swiglu(ops.add(saved["gated"], term), active)
            delta, term, saved["down"] = self._down.forward(active, need_output)
        return ops.add(delta, term, stream) if need_output else None, saved

    def _mlp_backward(self, grad: Tensor, saved: dict[str, Any]) -> Tensor:
        if self._mlp_as_one:
            x_grad = self._gate_up.mlp_backward(self._down, grad, saved.pop("whole"))
        else:
            self._buffers.ops.swiglu_backward(self._down.backward(grad, saved.pop("down")), saved["gated"])
            x_grad = self._gate_up.backward(saved.pop("gated"), saved.pop("gate_up"))
        return self._second_norm.backward(x_grad, saved.pop("norm"), grad)

    def _tiled_mlp(self, stream: Tensor, tile: int, need_output: bool) -> tuple[Any, dict[str, Any]]:
        saved = {"input": stream, "rng_state": self.dropout_state()}
        if not need_output:
            return None, saved
        output = self._buffers.new(*stream.shape)
        for part, result in zip(stream.split(tile), output.split(tile), strict=True):
            result.copy_(self._mlp(part, True)[0])
        return output, saved

    def _tiled_mlp_backward(self, grad: Tensor, tile: int, saved: dict[str, Any]) -> Tensor:
        """Each tile goes forward again, and then backward. The result replaces `grad`."""
        latest = [*self._gate_up.adapter_gradients, *self._down.adapter_gradients]
        sums = [torch.zeros_like(each, dtype=torch.float32) for each in latest]
        with self.dropping_as_at(saved["rng_state"]):
            for part, part_grad in zip(saved["input"].split(tile), grad.split(tile), strict=True):
                own = self._buffers.new(*part.shape).copy_(part_grad)  # with spare columns of its own
                part_grad.copy_(self._mlp_backward(own, self._mlp(part, False)[1]))
                for total, each in zip(sums, latest, strict=True):
                    total += each
        for total, each in zip(sums, latest, strict=True):
            each.copy_(total)
        return grad

    def _among_zeros(self, grad: Tensor, batch: PackedBatch) -> Tensor:
        zeros = self._buffers.new(len(batch.ids), grad.shape[1]).zero_()
        # In a tree one token may predict for several rows.
        return (zeros.index_add_ if batch.tree else zeros.index_copy_)(0, batch.predicting, grad)

    def _q_and_k(self, qk: Tensor) -> tuple[Tensor, ...]:
        return qk.split_with_sizes([self._q, self._k], 1)

    def backward(self, grad: Tensor, saved: dict[str, Any], at: Positions, need_input: bool = True) -> Any:
        """Empties `saved` as it goes, so that each activation is freed after its last use."""
        ops = self._buffers.ops
        if at.tile:
            grad = self._tiled_mlp_backward(grad, at.tile, saved.pop("mlp"))
        else:
            grad = self._mlp_backward(grad, saved.pop("mlp"))
        attended_grad = self._out.backward(grad, saved.pop("out"))
        if self._is_last:
            grad, attended_grad = (self._among_zeros(part, at.batch) for part in (grad, attended_grad))
        qkv_grad = self._buffers.new(grad.shape[0], self._q + 2 * self._k)
        parts = qkv_grad.split_with_sizes([self._q, self._k, self._k], 1)
        (tree_attention if at.batch.tree else ops).attention_backward(
            attended_grad, saved.pop("attention"), at.batch, self._heads, parts
        )
        del attended_grad
        ops.rotate(qkv_grad.narrow(1, 0, self._q + self._k), at.cos, at.sin, self._head_dim, True)
        for norm, part, kept in zip(self._head_norms, parts, saved.pop("head_norms", []), strict=False):
            norm.backward(part, kept, None, part)
        need_input = need_input or self.first_norm.trained
        x_grad = self._qkv.backward(qkv_grad, saved.pop("qkv"), need_input)
        return self.first_norm.backward(x_grad, saved.pop("first_norm"), grad) if need_input else None
