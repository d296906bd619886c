"""The fused decoder's attention for rows that share prefixes. It has the interface of plain.py's."""

from typing import Any

import torch
from torch import Tensor

from nbfinetune.model import row_attention
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.plain import Heads


def attention(q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, heads: Heads, out: Tensor) -> Any:
    assert batch.tree
    mask = row_attention.causal_mask(heads.window)
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        q, k, v = (x.unflatten(1, (-1, heads.dim)).transpose(0, 1)[None] for x in inputs)
        result = row_attention.attention(None, q, k, v, mask, rows=batch.tree)[0][0].flatten(1)
    out.copy_(result.detach())
    return result, inputs


def attention_backward(
    grad: Tensor, saved: Any, batch: PackedBatch, heads: Heads, outs: tuple[Tensor, ...]
) -> None:
    for out, found in zip(outs, torch.autograd.grad(saved[0], saved[1], grad), strict=True):
        out.copy_(found)
