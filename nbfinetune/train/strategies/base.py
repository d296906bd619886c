"""What the loop needs of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nbfinetune.train.job import Job

MakeOptimizer = Callable[[], torch.optim.Optimizer]


class Strategy(ABC):
    """Every rank must call each method, in the same order."""

    model: Any
    """The Transformers or PEFT model."""
    optimizer: torch.optim.Optimizer

    def __init__(self, job: Job) -> None:
        self.job = job
        self._updates = 0

    @abstractmethod
    def load(self) -> Any:
        """The model with its adapter. Its weights may be missing until `start`."""

    @abstractmethod
    def start(self, model: Any, module: nn.Module, make_optimizer: MakeOptimizer) -> nn.Module:
        """Spreads the model over the ranks. Returns what to call in place of `module`, the engine's."""

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds to the step's gradient, which is a sum over the ranks. `last` says that no more will come."""

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def update(self, learning_rate: float) -> Tensor:
        """Clips the gradient, steps the optimizer, and returns the gradient's norm."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        norm = self._update()
        self._updates += 1
        every = self.job.recipe.train.passed_through.get("torch_empty_cache_steps")
        if every and self._updates % every == 0:
            self.job.device.empty_cache()
        return norm

    @abstractmethod
    def _update(self) -> Tensor: ...

    @abstractmethod
    def own_weights(self) -> list[Tensor]:
        """This rank's part of the trained weights. What is written to them counts from the next pass on."""

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, after one pass together, a rank can run passes without gradients by itself."""
        return nullcontext()

    @abstractmethod
    def save(self, checkpoint: Path) -> None:
        """The trained weights and the optimizer."""

    @abstractmethod
    def restore(self, checkpoint: Path) -> None: ...

    @abstractmethod
    def whole_model(self, checkpoint: Path) -> AbstractContextManager[Path]:
        """For rank 0, a folder with the checkpoint's model as PEFT or Transformers saves it."""

    def trained(self) -> list[Any]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]
