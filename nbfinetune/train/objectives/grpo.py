"""Group relative policy optimisation (Shao et al., 2024), with one update for each batch of completions.

An example is a completion, with an `advantages` and a `sampler_log_probs` for each trained token, and the
`weight` of each token's loss. train/on_policy.py makes them.
"""

import numpy as np
import torch
from torch import Tensor

from nbfinetune.data.store.rows import Example, trained_tokens
from nbfinetune.recipe.grpo import GrpoSettings
from nbfinetune.train.engines.base import Engine, MicroBatch
from nbfinetune.train.job import Job
from nbfinetune.train.objectives.base import Comparing
from nbfinetune.train.scorer import Scorer

_LARGEST_RATIO = 2.0


class Grpo(Comparing):
    def __init__(self, job: Job, engine: Engine) -> None:
        super().__init__(job, engine)
        settings = GrpoSettings.of(job.recipe.train)
        self._beta, engine.temperature, engine.prefixes_repeat = settings.beta, settings.temperature, True

    def terms(self, example: Example) -> int:
        return trained_tokens(example)

    def begin(self, examples: list[Example], scorer: Scorer) -> None:
        super().begin(examples, scorer)
        if self._beta:
            with scorer.reference():
                self._reference = scorer.token_log_probs(examples)

    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        log_probs = torch.cat(self.engine.log_probs(batch.rows))

        def per_token(key: str) -> Tensor:
            values = [np.broadcast_to(row[key], len(row["advantages"])) for row in batch.rows]
            return log_probs.new_tensor(np.concatenate(values))

        # The sampler rounds differently, so its tokens are weighted by how likely training finds them.
        gap = log_probs.detach() - per_token("sampler_log_probs")
        losses = -per_token("advantages") * gap.exp().clamp(max=_LARGEST_RATIO)
        sums = {"sampling/gap": gap.abs().sum(), "sampling/capped_ratio": (gap.exp() > _LARGEST_RATIO).sum()}
        if self._beta:
            reference = (
                log_probs.detach()
                if batch.is_filler
                else torch.cat([self._reference[n] for n in batch.places])
            )
            kl = (reference - log_probs).exp() - (reference - log_probs) - 1
            losses, sums["kl"] = losses + self._beta * kl, kl.sum()
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of the log-probability
        shares = {name: total / self.total_terms for name, total in sums.items()}
        return {"loss": (ratio * losses * per_token("weight")).sum(), **shares}
