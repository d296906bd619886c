"""Everything that a rank knows about its run."""

from dataclasses import dataclass, field
from typing import Any, Self

from nbfinetune.data.store.rows import Rows, open_rows
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.train.group import Group
from nbfinetune.train.schedule import Schedule, epoch_units


class _Silent(EventLog):
    """The other ranks' log: only rank 0 writes events."""

    def write(self, kind: str, **fields: Any) -> None:
        pass


@dataclass
class StepClock:
    behind: float = 0.0
    """Seconds since the step that is being logged ended. Only an engine that logs late sets it."""
    aside: dict[int, float] = field(default_factory=dict)
    """Seconds that went on something else, by the step that they came before."""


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
    clock: StepClock = field(default_factory=StepClock)

    @classmethod
    def open(cls, folder: RunFolder, attempt: Attempt, group: Group) -> Self:
        recipe, plan = folder.recipe(), Plan.of(folder)
        train = recipe.train
        rows = open_rows(folder.data / "train.arrow", plan.task)
        held_out = open_rows(folder.data / "eval.arrow", plan.task) if plan.data["eval_rows"] else None
        seed = train.seed if train.data_seed is None else train.data_seed
        schedule = Schedule(
            epoch_units(rows.lengths, train.packing, plan.pack_length(train)),
            plan.global_batch,
            seed if train.train_sampling_strategy == "random" else None,
        )
        log = (EventLog if group.rank == 0 else _Silent)(attempt.events)
        return cls(folder, attempt, recipe, plan, group, log, rows, held_out, schedule)
