"""Simple preference optimisation (Meng et al., 2024). A reward is an answer's mean log-probability."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.objectives.base import Comparing


class Simpo(Comparing):
    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        means = torch.stack([row.mean() for row in self.engine.log_probs(batch.rows)]).view(-1, 2)
        rewards = self.settings["beta"] * means
        losses = -logsigmoid(rewards[:, 0] - rewards[:, 1] - self.settings["simpo_gamma"])
        return {"loss": losses.sum() / self.total_terms, "rows": losses, **self.reward_metrics(rewards)}
