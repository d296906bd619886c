"""Supervised fine-tuning: the mean loss of the step's trained tokens."""

from torch import Tensor

from nbfinetune.data.store.rows import Example, trained_tokens
from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.objectives.base import Objective


class Sft(Objective):
    def terms(self, example: Example) -> int:
        return trained_tokens(example)

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        return {"loss": self.engine.cross_entropy(batch.rows, 1 / self.total_terms)}
