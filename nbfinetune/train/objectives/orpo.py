"""Odds ratio preference optimisation (Hong et al., 2024): SFT on the chosen, and the two answers' odds."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nbfinetune.data.store.rows import IGNORED, Example, Row, trained_tokens
from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.objectives.base import Comparing
from nbfinetune.train.scorer import Scorer


def _with_prompt_trained(row: Row, image_token: int | None) -> Row:
    labels, end = row["labels"].copy(), np.flatnonzero(row["labels"] != IGNORED)[-1]
    labels[:end] = row["input_ids"][:end]
    return row | {"labels": np.where(labels == image_token, IGNORED, labels)}


class Orpo(Comparing):
    def begin(self, examples: list[Example], scorer: Scorer) -> None:
        before, image_token = examples, getattr(self.engine.model.config, "image_token_id", None)
        if self.settings["nll_on_prompt"]:
            examples = [
                pair | {"chosen": _with_prompt_trained(pair["chosen"], image_token)} for pair in examples
            ]
        # Of each chosen row's trained tokens, which are its answer.
        labels = (
            (old["chosen"]["labels"][1:], new["chosen"]["labels"][1:])
            for old, new in zip(before, examples, strict=True)
        )
        self._answers = [old[new != IGNORED] != IGNORED for old, new in labels]
        self._chosen_tokens = sum(trained_tokens(pair["chosen"]) for pair in examples)
        super().begin(examples, scorer)

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        rows = self.engine.log_probs(batch.rows)
        if self.settings["nll_on_prompt"]:  # as TRL has it: the mean over all tokens of the chosen rows
            nll = torch.stack([-row.sum() for row in rows[::2]]) * (self.total_terms / self._chosen_tokens)
            answers = self.job.device.upload([self._answers[place].nonzero()[0] for place in batch.places])
            rows[::2] = [row[answer] for row, answer in zip(rows[::2], answers, strict=True)]
        means = torch.stack([row.mean() for row in rows]).view(-1, 2)
        if not self.settings["nll_on_prompt"]:
            nll = -means[:, 0]
        # An answer that is certain would have infinite odds.
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        beta = self.settings["beta"]
        losses = nll - beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return {"loss": losses.sum() / self.total_terms, "rows": losses, **self.reward_metrics(beta * means)}
