"""A sequence classifier on a decoder or an encoder, scored by accuracy and macro-F1."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from nbfinetune.train.engines.base import MicroBatch
from nbfinetune.train.objectives.base import Objective

MATRIX_LABELS = 100  # with more, a confusion matrix is unreadable and would swell the events


def macro_f1(true: np.ndarray, predicted: np.ndarray, right: np.ndarray) -> float:
    """From counts by label: the mean over the labels that occur or are predicted."""
    seen = true + predicted > 0
    return float(np.mean(2 * right[seen] / (true + predicted)[seen]))


class Classify(Objective):
    def loss(self, batch: MicroBatch) -> dict[str, Tensor]:
        logits = self.engine.class_logits(batch.rows)
        labels, guesses = self.on_device([row["label"] for row in batch.rows]), logits.argmax(-1)
        smoothing, size = self.settings["label_smoothing_factor"], logits.shape[1]
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        shares = {
            "loss": losses.sum() / self.total_terms,
            "rows": losses,
            "accuracy": (guesses == labels).sum() / self.total_terms,
        }
        if not self.engine.model.training:
            counted = {"true": labels, "predicted": guesses, "right": labels[guesses == labels]}
            shares |= {name: values.bincount(minlength=size) for name, values in counted.items()}
            if size <= MATRIX_LABELS:
                shares["confusion"] = (labels * size + guesses).bincount(minlength=size * size)
        return shares

    def summarise(self, metrics: dict[str, Any]) -> dict[str, Any]:
        names, right = self.job.plan.data["label_names"], metrics["right"]
        found = {"loss": metrics["loss"], "accuracy": float(right.sum() / metrics["true"].sum())}
        found["macro_f1"] = macro_f1(metrics["true"], metrics["predicted"], right)
        if "confusion" in metrics:
            counts = metrics["confusion"].astype(int).reshape(len(names), -1)
            found["confusion"] = {"labels": names, "counts": counts.tolist()}
        return found
