"""The attention modules of today's families, with their projections as one and their heads in one pass."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from nbfinetune.model import row_attention
from nbfinetune.train.engines.fast.norms import norm_of, weight_of
from nbfinetune.train.engines.fast.plain import HeadSteps

_GATED = "Qwen3_5Attention", "Qwen3_5MoeAttention"  # each query head brings a gate for its result
ATTENTIONS = (
    *_GATED,
    *("Gemma3Attention", "Gemma4TextAttention", "GptOssAttention", "Lfm2Attention"),
    *("LlamaAttention", "Qwen2Attention", "Qwen3Attention", "Qwen3MoeAttention", "Qwen3VLTextAttention"),
)
PROJECTIONS = "q_proj", "k_proj", "v_proj"


class QuickAttention:
    def __init__(self, module: Any, ops: ModuleType, project: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        """`project` gives the results of those of PROJECTIONS that the module has."""
        children, kind = dict(module.named_children()), type(module).__name__
        self._ops, self._project, self._is_gated = ops, project, kind in _GATED
        self._angles_repeat = kind != "GptOssAttention"  # the others get each angle twice
        self._out = children.get("o_proj") or children["out_proj"]
        norms = [children.get(f"{part}_norm") or children.get(f"{part}_layernorm") for part in "qkv"]
        self._norms = [(norm, norm and norm_of(norm)) for norm in norms]

    def __call__(
        self,
        module: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: row_attention.Mask,
        shared_kv_states: Any = None,
        **more: Any,
    ) -> tuple[Tensor, None]:
        size, x = module.head_dim, hidden_states.squeeze(0)
        q, *rest = (y.unflatten(1, (-1, size)) for y in self._project(x))
        if self._is_gated:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        cos, sin = (y[0, :, : y.shape[2] // (1 + self._angles_repeat)] for y in position_embeddings)
        angles = (
            (cos, sin)
            if cos.stride(1) == 1 and cos.stride() == sin.stride()
            else (cos.contiguous(), sin.contiguous())
        )
        q = self._finished(q, *self._norms[0], angles)
        if (
            rest
        ):  # Gemma 4's values may be its keys' projection, and its last layers take both from earlier ones
            k, v = self._finished(rest[0], *self._norms[1], angles), self._finished(rest[-1], *self._norms[2])
        else:
            k, v = shared_kv_states[module.layer_type]
        if getattr(module, "store_full_length_kv", False):
            shared_kv_states[module.layer_type] = k, v
        more |= {
            "dropout": getattr(module, "attention_dropout", 0.0) * module.training,
            "scaling": module.scaling,
            "sliding_window": getattr(module, "sliding_window", None),
            "s_aux": getattr(module, "sinks", None),
        }
        read = row_attention.attention(module, q, k, v, attention_mask, **more)[0]
        return self._out((read * gate.sigmoid() if self._is_gated else read).flatten(2)), None

    def _finished(
        self,
        x: Tensor,
        norm: nn.Module | None,
        constants: tuple[float, float] | None,
        angles: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """As (1, heads, tokens, head_dim)."""
        if constants:
            x = self._ops.finish_heads(x, HeadSteps(weight_of(norm), *constants, angles))
        else:
            x = norm(x) if norm else x
            x = self._ops.finish_heads(x, HeadSteps(angles=angles)) if angles else x
        return x[None].transpose(1, 2)
