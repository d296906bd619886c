"""A decoder and the head, put together as the engine does, but with the step cut as a test says."""

import torch

from nbfinetune.data.store.rows import trained_tokens
from nbfinetune.plan.memory.budget import Savings
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.fused import FusedDecoder
from nbfinetune.train.engines.fast.head import Head
from nbfinetune.train.engines.fast.stock import StockDecoder
from nbfinetune.train.strategies.replicated import one_gradient_buffer


class Step:
    def __init__(self, model, ops=plain, dtype=torch.float32, device=None, stock=False, fp8=False):
        self.model, self.ops, self.device = model, ops, device or Device()
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.decoder = (
            StockDecoder(model, ops, dtype, self.device, fp8=fp8)
            if stock
            else FusedDecoder(model, ops, dtype, self.device, fp8)
        )
        self.dtype, self.casts = dtype, stock and dtype != torch.float32
        one_gradient_buffer(list(self.trained.values()))

    def run(
        self, rows, parts=None, recomputed=0, head_chunk=1000, by_log_probs=False, scale=1, **more_savings
    ):
        """The mean loss, and its gradients."""
        weight, total = 1 / sum(map(trained_tokens, rows)), 0.0
        matrix = self.model.get_output_embeddings().weight
        self.decoder.take_adapters()
        for part in parts or [range(len(rows))]:
            batch = PackedBatch.of([rows[index] for index in part], self.device)
            with torch.autocast("cuda" if self.device.on_gpu else "cpu", self.dtype, self.casts):
                hidden = self.decoder(batch, Savings(recomputed, **more_savings)).to(self.dtype)
            head = Head.of(self.model.config, self.ops, batch.targets, head_chunk)
            if by_log_probs:
                loss = -weight * head.log_probs(hidden, matrix).sum()
            else:
                loss = head.cross_entropy(hidden, matrix, weight)[0]
            (loss * scale).backward()
            total += loss.item()
        return total, {name: parameter.grad / scale for name, parameter in self.trained.items()}
