"""Runs of a sweep that train by turns, in one process and on one copy of the base model.

A turn starts from the run's latest checkpoint and ends with a new one. So only one adapter and optimizer are
ever in memory, each run learns what it would alone, and a run that fails costs the others nothing.
"""

import copy
import gc
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import TASKS

_SHORTEST_SECONDS = 20.0
_TIMES_THE_SWITCH = 30


class SharedBase:
    """Keeps the latest base model that was loaded."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._model: Any = None

    def get(self, recipe: Recipe, plan: Plan, load: Callable[[], Any]) -> Any:
        """Layers of its own, for an adapter to wrap, around the shared weights."""
        # A classifier's head is new, and starts at random.
        head = (*plan.data["label_names"], recipe.train.seed) if TASKS[plan.task].classifies else None
        key = (
            recipe.model,
            plan.model_commit,
            plan.version,
            plan.precision,
            plan.engine,
            recipe.load_in_4bit,
            head,
            plan.data.get("vocab_size"),
        )
        if key != self._key:
            self._model = None
            gc.collect()
            self._model, self._key = load(), key
        weights = [
            *self._model.parameters(),
            *(getattr(p, "quant_state", None) for p in self._model.parameters()),
        ]
        return copy.deepcopy(self._model, {id(weight): weight for weight in weights})


@dataclass(frozen=True)
class Turn:
    base: SharedBase
    is_later: bool
    ordered: float = field(default_factory=time.monotonic)

    def seconds(self, began: float) -> float:
        """How long to train, so that the time spent on switching is small beside it."""
        return max(_SHORTEST_SECONDS, _TIMES_THE_SWITCH * (began - self.ordered))
