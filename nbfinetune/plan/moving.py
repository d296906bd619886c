"""Where a resume may train, if not where the run began."""

from collections.abc import Mapping
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware.placement import Placement, expected_placement
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.profiles import overlaid
from nbfinetune.recipe import Compute
from nbfinetune.recipe.load import given_keys
from nbfinetune.runs.folder import RunFolder

_MAY_CHANGE = ("gpus", "processes", "nodes", "max_memory", "slurm", "env", "setup", "container", "stage")


def changed_compute(folder: RunFolder, changes: Mapping[str, Any]) -> Compute:
    if fixed := [key for key in changes if key not in _MAY_CHANGE]:
        raise InputError(
            f"A resume cannot change {fixed[0]}. Of `compute` it can change {', '.join(_MAY_CHANGE)}."
        )
    return overlaid(given_keys(folder.asked().compute), dict(changes))


def placement_to_resume(folder: RunFolder, compute: Compute) -> Placement:
    """A step keeps its rows on any number of ranks, so the run goes on as it would have."""
    plan = Plan.read(folder)
    if plan and plan.device == "cpu":
        if compute.gpus:
            raise InputError(f"The run {folder.name} began on the CPU. Set `processes`, and not `gpus`.")
        compute = compute.model_copy(update={"gpus": 0})
    placement = expected_placement(compute)
    if plan and plan.device == "cuda" and not placement.on_gpu:
        raise InputError(f"The run {folder.name} began on a GPU. Resume it on a machine that has one.")
    if plan and plan.strategy.startswith("zero") and placement.ranks != plan.world_size:
        raise InputError(
            f"The run {folder.name} began on {plan.world_size} rank(s), and DeepSpeed cannot resume on "
            f"{placement.ranks}. Keep that number."
        )
    return placement
