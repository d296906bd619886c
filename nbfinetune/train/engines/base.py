"""What the loop and the objectives need of an engine."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbfinetune.data.store.images import ImageStore
from nbfinetune.data.store.rows import IGNORED, Example, Row, images_of, rows_of
from nbfinetune.inference.slots import TokenStep
from nbfinetune.model.vision import FeatureCache, Vision
from nbfinetune.train.job import Job


@dataclass(frozen=True)
class MicroBatch:
    """The examples of one pass."""

    places: list[int]
    """Their positions among the step's examples."""
    examples: list[Example]
    is_filler: bool = False
    """It counts for nothing, and only keeps this rank in step with the others."""

    @property
    def rows(self) -> list[Row]:
        return [row for example in self.examples for row in rows_of(example)]


def micro_batches(examples: list[Example], groups: list[list[int]], passes: int) -> list[MicroBatch]:
    """One for each group of places, and then fillers until there are as many as `passes`."""
    batches = [MicroBatch(places, [examples[place] for place in places]) for places in groups]
    return batches + [MicroBatch([0], examples[:1], True) for _ in range(passes - len(batches))]


def token_count(example: Example) -> int:
    return sum(len(row["input_ids"]) for row in rows_of(example))


def _row_with_an_image(job: Job) -> list[Row]:
    """The shortest of the first few."""
    stored = (rows[n] for rows in (job.train_rows, job.eval_rows) if rows for n in range(len(rows)))
    found = itertools.islice((row for example in stored for row in rows_of(example) if "images" in row), 16)
    row = min(found, key=lambda row: len(row["input_ids"]), default=None)
    if row is None:
        return []
    ids = np.append(row["input_ids"], 0)
    return [
        {"input_ids": ids, "labels": np.append(np.full(len(ids) - 1, IGNORED), 0), "images": row["images"]}
    ]


class Engine(ABC):
    """Its results have a gradient, unless torch's gradients are turned off."""

    module: nn.Module
    """What the engine calls for a pass. It has the model's parameters, by the model's names."""
    router_loss: Tensor | None = None
    """What the latest pass adds to the loss, to spread tokens over the experts."""
    temperature = 1.0
    """It divides the logits."""
    prefixes_repeat = False
    """Many of a step's examples begin alike, so it pays to compute what they share once."""
    against_fp8: str | None = "only the `fast` engine has it"

    def __init__(self, job: Job, model: Any) -> None:
        self.job, self.model = job, model
        self.vision: Vision | None = None
        self._an_image: list[Row] = []
        if job.plan.data.get("images"):
            # Sharded ranks must all call the encoder in every pass, so none can reuse features.
            together = job.plan.strategy in ("fsdp", "zero3") or (
                job.plan.strategy == "zero2" and job.recipe.lora and job.recipe.lora.vision
            )
            cache = None if together else FeatureCache(job.folder.features)
            self.vision = Vision.of(model, job.folder.tokenizer, ImageStore(job.folder.data).open, cache)
            self._an_image = _row_with_an_image(job) if together else []

    def start(self, wrapped: nn.Module) -> None:
        """`wrapped` is what the strategy has made of `module`."""
        self.module = wrapped

    @abstractmethod
    def deal(self, examples: list[Example]) -> list[MicroBatch]:
        """Begins a round of passes, and returns this rank's: at least one. An example is never split.

        The weights must not change until the next round.
        """

    def log_probs(self, rows: list[Row]) -> list[Tensor]:
        """For each row, those of its trained tokens, in fp32."""
        return self._log_probs(rows + self._lacking(rows))[: len(rows)]

    def cross_entropy(self, rows: list[Row], weight: float) -> tuple[Tensor, Tensor]:
        """`weight` times the sum of the trained tokens' losses; and those losses, with no gradient."""
        losses = -torch.cat(self.log_probs(rows))
        return losses.sum() * weight, losses.detach()

    @abstractmethod
    def _log_probs(self, rows: list[Row]) -> list[Tensor]: ...

    def _lacking(self, rows: list[Row]) -> list[Row]:
        """What a pass needs beside these rows, to keep in step with ranks that have images."""
        return [] if images_of(rows) else self._an_image

    @abstractmethod
    def class_logits(self, rows: list[Row]) -> Tensor:
        """A classifier's, as (rows, classes), in fp32."""

    def use_less_memory(self) -> bool:
        """Asked when a pass has run out of memory. True if this rank may try the round again."""
        return False

    def release(self) -> None:  # noqa: B027
        """Leaves the model fit to generate with, until the next pass."""

    def token_step(self) -> TokenStep | None:
        """A quicker way to generate than the model's own layers. It holds until the weights change."""
        return None
