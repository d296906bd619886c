"""What the sharded trainer needs of a strategy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch


class Shards(Protocol):
    """Made from the Job. Every rank must call each method, in the same order."""

    model: Any
    """The Transformers or PEFT model."""
    optimizer: torch.optim.Optimizer
    """The one that updates this rank's part."""

    def start(self, make_optimizer: Callable[[], torch.optim.Optimizer]) -> torch.nn.Module:
        """Spreads the model over the ranks, and returns the module to call in its place."""

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        """Adds a batch's gradient, averaged over the ranks. `last` says that the step ends with it."""

    def step(self) -> float:
        """Clips, updates, and returns the gradient's norm."""

    def save(self, path: Path) -> None:
        """Each rank writes its part of the trained weights and of the optimizer."""

    def restore(self, path: Path) -> None: ...

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """A parameter or buffer, gathered."""

    def sizes(self, tensor: torch.Tensor) -> tuple[int, int]:
        """How many of a tensor's numbers this rank holds, and how many it has in all."""
