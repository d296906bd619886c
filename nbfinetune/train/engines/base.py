"""What the loop and the objectives need of an engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nbfinetune.data.store.rows import Example, Row, rows_of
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

    def __init__(self, job: Job, model: Any) -> None:
        self.job, self.model = job, model

    def start(self, wrapped: nn.Module) -> None:
        """`wrapped` is what the strategy has made of `module`."""
        self.module = wrapped

    @abstractmethod
    def deal(self, examples: list[Example]) -> list[MicroBatch]:
        """Begins a round of passes, and returns this rank's: at least one. An example is never split.

        The weights must not change until the next round.
        """

    @abstractmethod
    def log_probs(self, rows: list[Row]) -> list[Tensor]:
        """For each row, those of its trained tokens, in fp32."""

    @abstractmethod
    def cross_entropy(self, rows: list[Row], weight: float) -> Tensor:
        """`weight` times the sum of the trained tokens' losses."""

    @abstractmethod
    def class_logits(self, rows: list[Row]) -> Tensor:
        """A classifier's, as (rows, classes), in fp32."""

    def use_less_memory(self) -> bool:
        """Asked when a pass has run out of memory. True if this rank may try the round again."""
        return False

    def release(self) -> None:  # noqa: B027
        """Leaves the model fit to generate with, until the next pass."""
