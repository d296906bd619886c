"""`task: classify`: a sequence classifier on a decoder or an encoder, scored by accuracy and macro-F1."""

from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainingArguments

from nbfinetune.data.store.rows import Rows
from nbfinetune.model.loading import has_experts, load_trainable
from nbfinetune.train.arguments import trainer_settings
from nbfinetune.train.job import Job
from nbfinetune.train.steps import MicroBatches

MATRIX_LABELS = 100  # with more, a confusion matrix is unreadable and would swell the events


def build_trainer(job: Job) -> Any:
    model = load_trainable(job.folder, job.recipe, job.plan, job.group.device)
    model.config.use_cache = False
    settings = trainer_settings(job.folder, job.recipe, job.plan)
    settings.setdefault("ddp_find_unused_parameters", has_experts(model))
    arguments = TrainingArguments(**settings | {"label_names": ["labels"]})
    return ClassifyTrainer(model=model, args=arguments, train_dataset=job.train_rows)


def scores(true: np.ndarray, predicted: np.ndarray, right: np.ndarray) -> dict[str, float]:
    """From counts by label. Macro-F1 is the mean over the labels that occur or are predicted."""
    seen = true + predicted > 0
    return {
        "eval_accuracy": float(right.sum() / true.sum()),
        "eval_macro_f1": float(np.mean(2 * right[seen] / (true + predicted)[seen])),
    }


class ClassifyTrainer(MicroBatches, Trainer):
    _right: Any = 0  # of this rank's training rows since the last log
    _seen = 0

    def mean_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        labels = inputs["labels"]
        loss, outputs = super().mean_loss(model, inputs, True)
        if self.model.training and self._weight:  # a row that only fills a rank's turn has no weight
            self._right += (outputs.logits.argmax(-1) == labels).sum()
            self._seen += len(labels)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Adds the accuracy on the training rows, which a run with no eval data has too."""
        if "loss" in logs:
            right, seen = self.job.group.sum(float(self._right), self._seen)
            logs, self._right, self._seen = logs | {"accuracy": right / seen}, 0, 0
        super().log(logs, *args, **kwargs)

    def collate(self, batch: list[dict]) -> dict[str, torch.Tensor]:
        # On the right: an encoder reads the first token, and a decoder the last that is not padding.
        shape = len(batch), max(len(row["input_ids"]) for row in batch)
        ids, mask = np.full(shape, self.job.plan.data["pad_token_id"]), np.zeros(shape, np.int64)
        for place, row in enumerate(batch):
            length = len(row["input_ids"])
            ids[place, :length], mask[place, :length] = row["input_ids"], 1
        labels = torch.tensor([row["label"] for row in batch])
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(mask),
            "labels": labels,
        }

    def eval_metrics(self, rows: Rows) -> dict[str, Any]:
        names = self.job.plan.data["label_names"]
        loss, true, predicted = 0.0, [], []
        for batch, counts in self.eval_batches(rows):
            mean, outputs, labels = self.prediction_step(self.model, self.collate(batch), False)
            if counts:
                loss += mean.item() * len(batch)
                true += labels.tolist()
                predicted += (outputs[0] if isinstance(outputs, tuple) else outputs).argmax(-1).tolist()

        def counted(values: list[int], size: int) -> np.ndarray:
            own = np.bincount(np.array(values, np.int64), minlength=size)
            return np.array(self.job.group.sum(*own.tolist()), np.int64)

        size, pairs = len(names), list(zip(true, predicted, strict=True))
        right = [label for label, guess in pairs if label == guess]
        metrics: dict[str, Any] = {"eval_loss": self.job.group.sum(loss)[0] / len(rows)}
        metrics |= scores(counted(true, size), counted(predicted, size), counted(right, size))
        if size <= MATRIX_LABELS:
            cells = counted([label * size + guess for label, guess in pairs], size * size)
            metrics["eval_confusion"] = {"labels": names, "counts": cells.reshape(size, size).tolist()}
        return metrics
