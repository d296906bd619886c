"""`task: prefer`: TRL's DPOTrainer, on the tokens that the preview shows.

The reference is the model as the run starts: the base, or the earlier run that `model` names.
"""

import copy
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from nbfinetune.compat import complete_reference_adapter, trl_loss_runs_on, use_plain_head
from nbfinetune.data.store.rows import IGNORED, Rows
from nbfinetune.model.loading import has_experts, load_trainable, trainables_in_fp32
from nbfinetune.train.arguments import dpo_settings
from nbfinetune.train.engines.trl import trainer_inputs
from nbfinetune.train.job import Job
from nbfinetune.train.steps import MicroBatches

_FROM_TRL = {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}


def build_trainer(job: Job) -> Any:
    model = load_trainable(job.folder, job.recipe, job.plan, job.group.device)
    settings = dpo_settings(job.folder, job.recipe, job.plan)
    settings.setdefault("ddp_find_unused_parameters", has_experts(model))
    # For an adapter TRL makes a frozen copy of the adapter alone.
    reference = None if job.recipe.lora else copy.deepcopy(model).requires_grad_(False).eval()
    # TRL insists on texts to tokenise. It never trains on these: steps.py hands it each batch.
    unused = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    inputs = trainer_inputs(job, model) | {"train_dataset": unused}
    trainer = PreferTrainer(ref_model=reference, args=DPOConfig(**settings), **inputs)
    trainables_in_fp32(model)
    complete_reference_adapter(model)
    if not trl_loss_runs_on(job.plan.device):
        for each in filter(None, (model, reference)):
            use_plain_head(each)
    return trainer


class _ThisRank:
    """An accelerator that gathers nothing. TRL's metrics would need batches of one size on all ranks."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name in ("gather", "gather_for_metrics"):
            return lambda tensor: tensor
        return getattr(self._accelerator, name)


class PreferTrainer(MicroBatches, DPOTrainer):
    accelerator: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._latest = np.zeros(len(_FROM_TRL))  # the means of the latest batch
        self._sums = np.zeros(len(_FROM_TRL))  # over the steps since the last log
        self._steps = 0

    def collate(self, batch: list[dict]) -> dict[str, torch.Tensor]:
        """All the chosen, then all the rejected, as TRL's own collator lays them out."""
        rows = [pair[side] for side in ("chosen", "rejected") for pair in batch]
        shape = len(rows), max(len(row["input_ids"]) for row in rows)
        ids = np.full(shape, self.job.plan.data["pad_token_id"] or 0)
        seen, trained = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for place, row in enumerate(rows):
            span = place, slice(len(row["input_ids"]))
            ids[span], seen[span], trained[span] = row["input_ids"], 1, row["labels"] != IGNORED
        arrays = {"input_ids": ids, "attention_mask": seen, "completion_mask": trained}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def mean_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        accelerator, self.accelerator = self.accelerator, _ThisRank(self.accelerator)
        try:
            loss = super().mean_loss(model, inputs, return_outputs)
        finally:
            self.accelerator = accelerator
        measured = self._metrics["train" if self.model.training else "eval"]
        self._latest = np.array([measured[name][-1] for name in _FROM_TRL.values()])
        measured.clear()
        return loss

    def backward_pass(self, model: Any, inputs: Any, last: bool) -> torch.Tensor:
        loss = super().backward_pass(model, inputs, last)
        self._sums += self._latest * self._weight / self.job.group.size
        self._steps += last
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            means = self.job.group.sum(*(self._sums / self._steps).tolist())
            logs = logs | dict(zip(_FROM_TRL, means, strict=True))
            self._sums[:], self._steps = 0, 0
        super().log(logs, *args, **kwargs)

    def eval_metrics(self, rows: Rows) -> dict[str, Any]:
        sums = np.zeros(1 + len(_FROM_TRL))
        for batch, counts in self.eval_batches(rows):
            loss = self.prediction_step(self.model, self.collate(batch), prediction_loss_only=True)[0]
            sums += np.array([loss.item(), *self._latest]) * counts * len(batch)
        totals = zip(["loss", *_FROM_TRL], self.job.group.sum(*sums.tolist()), strict=True)
        return {f"eval_{name}": total / len(rows) for name, total in totals}

    def save_model(self, output_dir: str, **options: Any) -> None:
        super().save_model(output_dir, **options)
        # A resume makes the reference anew. Finding it here, some Trainers would restore nothing else.
        if self.args.should_save:
            shutil.rmtree(Path(output_dir) / "ref", ignore_errors=True)
