"""What the loop needs of an objective."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbfinetune.data.store.rows import Example
from nbfinetune.recipe.tasks import has_reference, objective_of
from nbfinetune.train.engines.base import Engine, MicroBatch
from nbfinetune.train.job import Job
from nbfinetune.train.scorer import Scorer


class Objective(ABC):
    """A step's loss depends on the step's examples alone, and not on how ranks and passes divide them."""

    context: AbstractContextManager = nullcontext()
    """It surrounds each forward pass and its backward pass."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self.job, self.engine = job, engine
        row, given = objective_of(job.plan.task, job.recipe.train), job.recipe.train.passed_through
        self.settings = {key: given.get(key, default) for key, default in row.settings.items()}
        self.has_reference = has_reference(job.plan.task, job.recipe.train)

    def terms(self, example: Example) -> int:
        """How many terms an example adds to the mean loss."""
        return 1

    def begin(self, examples: list[Example], scorer: Scorer) -> None:
        """Every rank calls it with all the examples of a step, before the step's passes."""
        self.examples, self.total_terms = examples, sum(map(self.terms, examples))

    @abstractmethod
    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        """This micro-batch's share of the step's `loss` and other metrics. The shares are added up.

        `rows` has each example's own loss. Their mean, weighted by `terms`, is the step's.
        """

    def summarise(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """What to report of an evaluation. In one, `loss` may also give vectors of counts."""
        return metrics

    def weight(self, batch: MicroBatch) -> float:
        return sum(map(self.terms, batch.examples)) / self.total_terms

    def on_device(self, integers: Any) -> Tensor:
        return self.job.device.upload([np.asarray(integers)])[0]


class Comparing(Objective):
    """An objective that compares log-probabilities."""

    def __init__(self, job: Job, engine: Engine) -> None:
        super().__init__(job, engine)
        if not (job.recipe.lora and job.recipe.lora.lora_dropout):  # its noise would pass for a difference
            for module in engine.model.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0.0

    def reward_metrics(self, rewards: Tensor) -> dict[str, Tensor]:
        """`rewards` is (pairs, 2): of the chosen row, and of the rejected."""
        margins = (rewards[:, 0] - rewards[:, 1]).detach()
        pairs = len(self.examples)
        return {"reward_margin": margins.sum() / pairs, "reward_accuracy": (margins > 0).sum() / pairs}
