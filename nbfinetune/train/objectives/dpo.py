"""Direct preference optimisation (Rafailov et al., 2023)."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nbfinetune.data.store.rows import Example
from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.objectives.base import Comparing
from nbfinetune.train.scorer import Scorer


class Dpo(Comparing):
    def begin(self, examples: list[Example], scorer: Scorer) -> None:
        super().begin(examples, scorer)
        with scorer.reference():
            self._reference = scorer.log_probs(examples)

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        log_probs = torch.stack([row.sum() for row in self.engine.log_probs(batch.rows)]).view(-1, 2)
        rewards = self.settings["beta"] * (log_probs - self._reference[self.on_device(batch.places)])
        losses = -logsigmoid(rewards[:, 0] - rewards[:, 1])
        return {"loss": losses.sum() / self.total_terms, "rows": losses, **self.reward_metrics(rewards)}
