"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on answers that are each labelled good or bad."""

import numpy as np
import torch
from torch import Tensor

from nbfinetune.data.store.rows import IGNORED, Example, Row
from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.objectives.base import Comparing
from nbfinetune.train.scorer import Scorer


def _mismatched(asking: Row, answering: Row, max_length: int) -> Row:
    """One row's prompt, with another's completion."""
    end, start = (int(np.argmax(row["labels"][1:] != IGNORED)) + 1 for row in (asking, answering))
    keys = "input_ids", "labels"
    joined = {key: np.concatenate([asking[key][:end], answering[key][start:]])[:max_length] for key in keys}
    return joined | ({"images": asking["images"]} if "images" in asking else {})


class Kto(Comparing):
    def begin(self, examples: list[Example], scorer: Scorer) -> None:
        super().begin(examples, scorer)
        # How far the model has moved in general: a completion's reward is measured against that.
        unrelated = [
            _mismatched(row, examples[n - 1], self.job.plan.max_length) for n, row in enumerate(examples)
        ]
        with scorer.reference():
            self._reference, before = scorer.log_probs(examples)[:, 0], scorer.log_probs(unrelated)
        self._kl = (scorer.log_probs(unrelated) - before).mean().clamp(min=0)
        self._desirable = sum(row["label"] for row in examples)

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        settings, good = self.settings, self.on_device([row["label"] for row in batch.rows]).bool()
        log_probs = torch.stack([row.sum() for row in self.engine.log_probs(batch.rows)])
        rewards = settings["beta"] * (log_probs - self._reference[self.on_device(batch.places)])
        gains = rewards - settings["beta"] * self._kl
        losses = torch.where(
            good,
            settings["desirable_weight"] * (-gains).sigmoid(),
            settings["undesirable_weight"] * gains.sigmoid(),
        )
        shares = {
            "loss": losses.sum() / self.total_terms,
            "rows": losses,
            "kl": self._kl * self.weight(batch),
        }
        if self._desirable and (undesirable := self.total_terms - self._desirable):
            shares["reward_margin"] = torch.where(
                good, rewards / self._desirable, -rewards / undesirable
            ).sum()
        return shares
