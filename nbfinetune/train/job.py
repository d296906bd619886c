"""Everything that a rank knows about its run."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from nbfinetune.data.store.rows import Rows, open_rows
from nbfinetune.model.loading import DTYPES
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.schedule import Schedule
from nbfinetune.plan.strategy import DEEPSPEED
from nbfinetune.recipe import Recipe
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.train.device import Device
from nbfinetune.train.group import Group
from nbfinetune.train.turns import Turn


class _Silent(EventLog):
    """The other ranks' log: only rank 0 writes events."""

    def write(self, kind: str, **fields: Any) -> None:
        pass


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    attempt: Attempt
    recipe: Recipe
    plan: Plan
    group: Group
    log: EventLog
    train_rows: Rows
    eval_rows: Rows | None
    schedule: Schedule
    turn: Turn | None = None
    """If it shares its process with other runs of a sweep."""

    @classmethod
    def open(cls, folder: RunFolder, attempt: Attempt, group: Group, turn: Turn | None = None) -> Self:
        recipe, plan = folder.recipe(), Plan.of(folder)
        rows = open_rows(folder.data / "train.arrow", plan.task)
        held_out = open_rows(folder.data / "eval.arrow", plan.task) if plan.data["eval_rows"] else None
        log = (EventLog if group.rank == 0 else _Silent)(attempt.events)
        schedule = Schedule.of(recipe.train, plan, rows.lengths)
        return cls(folder, attempt, recipe, plan, group, log, rows, held_out, schedule, turn)

    @property
    def goes_on(self) -> bool:
        """Whether this attempt has had a turn before."""
        return bool(self.turn and self.turn.is_later)

    @property
    def device(self) -> Device:
        return self.group.device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.plan.precision]

    def autocast(self) -> torch.autocast:
        """DeepSpeed needs none: it keeps all weights in the plan's precision."""
        mixed = self.plan.precision != "fp32" and self.plan.strategy not in DEEPSPEED
        return torch.autocast(self.plan.device, self.dtype, enabled=mixed)
