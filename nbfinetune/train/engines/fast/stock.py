"""The decoder's own layers under autograd, on rows laid end to end.

FSDP and ZeRO gather weights and collect gradients in hooks, which only fire if each layer is called.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from nbfinetune.model.loading import rope_switch
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.plain import attend_to_row

_ATTENTION = "nbfinetune_packed"


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    lengths: list[int],
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Causal within each row. Transformers gives (1, heads, tokens, head_dim), and wants heads third."""
    parts = (x.to(value.dtype).split(lengths, dim=2) for x in (query, key, value))
    rows = [attend_to_row(q, k, v, sliding_window) for q, k, v in zip(*parts, strict=True)]
    return torch.cat([row.transpose(1, 2) for row in rows], dim=1), None


class StockDecoder:
    def __init__(self, model: Any) -> None:
        AttentionInterface.register(_ATTENTION, _attention)
        model.set_attn_implementation(_ATTENTION)
        self._body, self._rope_switch = model.get_decoder(), rope_switch(model.config)

    def take_adapters(self) -> None:
        """The layers read their parameters themselves."""

    def __call__(self, batch: PackedBatch, recomputed: int) -> Tensor:
        """The hidden states at `batch.predicting`. The first `recomputed` layers keep only their input."""
        body = self._body
        stream = body.embed_tokens(batch.ids[None])
        inputs = {
            "position_embeddings": batch.angles(body.rotary_emb, self._rope_switch, stream),
            "lengths": batch.lengths,
        }
        for number, layer in enumerate(body.layers):
            call = partial(layer, **inputs)
            stream = checkpoint(call, stream, use_reentrant=False) if number < recomputed else call(stream)
        return body.norm(stream[0, batch.predicting])
