"""Supervised fine-tuning: the mean loss of the step's trained tokens."""

import numpy as np
from torch import Tensor

from nbfinetune.data.store.rows import Example, trained_tokens
from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.objectives.base import Objective


class Sft(Objective):
    def terms(self, example: Example) -> int:
        return trained_tokens(example)

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        loss, of_tokens = self.engine.cross_entropy(batch.rows, 1 / self.total_terms)
        sizes = np.array(list(map(trained_tokens, batch.rows)))
        owners, counts = self.job.device.upload([np.repeat(np.arange(len(sizes)), sizes), sizes])
        return {
            "loss": loss,
            "rows": of_tokens.new_zeros(len(sizes)).index_add_(0, owners, of_tokens) / counts,
        }
