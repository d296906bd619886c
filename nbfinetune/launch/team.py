"""Starts the LoRA runs of a sweep under one supervisor for each device, so that they share the base model."""

import os
import re
import uuid
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import OBJECTIVE_KEYS
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.supervisor.processes import module_command, start_detached

_MOST_RUNS = 16  # each has its own process for MLflow
# Other pass-through keys may change the whole process, as torch_compile and tf32 do.
_HARMLESS = re.compile(
    "|".join(["adam_\\w+", "lr_scheduler_kwargs", "optim_args", "ddp_\\w+", *OBJECTIVE_KEYS])
)


class Team:
    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._joined: list[tuple[RunFolder, Attempt, int]] = []

    def join(self, folder: RunFolder, attempt: Attempt, lock: int) -> None:
        self._joined.append((folder, attempt, os.dup(lock)))

    def start(self) -> None:
        locks = [lock for _, _, lock in self._joined]
        words = [
            word for folder, attempt, lock in self._joined for word in (folder.path, attempt.number, lock)
        ]
        try:
            if self._joined:
                log = self._joined[0][1].log("supervisor")
                start_detached(module_command("nbfinetune.supervisor.team", *words), log, locks)
        finally:
            for lock in locks:
                os.close(lock)


def _shared_by(recipe: Recipe) -> Hashable:
    """What runs must have in common to share a process. None for one that needs its own."""
    compute, train, lora = recipe.compute, recipe.train, recipe.lora
    ranks = len(compute.gpus) if isinstance(compute.gpus, list) else compute.gpus or compute.processes or 1
    if (
        not lora
        or lora.init_lora_weights == "loftq"
        or recipe.engine == "unsloth"
        or train.report_to
        or not all(map(_HARMLESS.fullmatch, train.passed_through))
        or ranks > 1
        or compute.strategy not in ("auto", "ddp")
        or compute.slurm is not None
        or any((compute.host, compute.container, compute.setup, compute.env, compute.stage))
        or any((compute.offload, compute.deepspeed))
    ):
        return None
    return (
        recipe.model,
        recipe.revision,
        recipe.load_in_4bit,
        train.bf16,
        train.fp16,
        compute.model_dump_json(),
    )


@contextmanager
def teams_for(recipes: Sequence[Recipe], at_once: int | None) -> Iterator[list[Team | None]]:
    """Each run's team, if it has one. Those that have joined are started when the block ends."""
    alike: dict[Hashable, list[int]] = {}
    for place, recipe in enumerate(recipes):
        if key := _shared_by(recipe):
            alike.setdefault(key, []).append(place)
    teams: dict[int, Team] = {}
    for places in alike.values():
        count = max(at_once or 1, -(-len(places) // _MOST_RUNS))
        for own in (places[first::count] for first in range(count)):
            teams |= dict.fromkeys(own if len(own) > 1 else [], Team())
    try:
        yield [teams.get(place) for place in range(len(recipes))]
    finally:
        for team in dict.fromkeys(teams.values()):
            team.start()
