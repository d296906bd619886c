"""Log-probabilities with no gradient: under the model as it is now, or as it was when the run began."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nbfinetune.data.store.rows import Example, rows_of
from nbfinetune.train.engines.base import Engine
from nbfinetune.train.job import Job
from nbfinetune.train.strategies.base import Strategy


class Scorer:
    """Every rank must ask the same."""

    def __init__(self, job: Job, engine: Engine, strategy: Strategy, has_reference: bool) -> None:
        """The reference model is a copy of just the trained weights that this rank holds."""
        self._job, self._engine, self._strategy = job, engine, strategy
        self._reference = [weight.clone() for weight in strategy.own_weights()] if has_reference else []
        modules = engine.model.modules()
        self._dropouts = [module for module in modules if isinstance(module, torch.nn.Dropout)]

    @torch.no_grad()
    def log_probs(self, examples: list[Example]) -> Tensor:
        """Of each row's trained tokens together, as (examples, rows in an example)."""
        device = self._job.device
        scores = torch.zeros(len(examples), len(rows_of(examples[0])), device=device.torch_device)
        # Dealt as for training, so that equal weights give equal bits.
        batches = self._engine.deal(examples)
        with self._no_dropout():
            for batch in batches:
                sums = torch.stack([row.sum() for row in self._engine.log_probs(batch.rows)])
                if not batch.is_filler:
                    scores[device.upload([np.array(batch.places)])[0]] = sums.view(len(batch.places), -1)
        return self._job.group.sum_tensors({"scores": scores})["scores"]

    @torch.no_grad()
    def token_log_probs(self, rows: list[Example]) -> dict[int, Tensor]:
        """Of the rows that this rank is dealt, by their place."""
        found: dict[int, Tensor] = {}
        with self._no_dropout():
            for batch in self._engine.deal(rows):
                log_probs = self._engine.log_probs(batch.rows)
                found |= {} if batch.is_filler else dict(zip(batch.places, log_probs, strict=True))
        return found

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Inside, the model has the weights that the run began with."""
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for weight, other in zip(self._strategy.own_weights(), self._reference, strict=True):
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)

    @contextmanager
    def _no_dropout(self) -> Iterator[None]:
        active = [dropout.eval() for dropout in self._dropouts if dropout.training]
        yield
        for dropout in active:
            dropout.train()
