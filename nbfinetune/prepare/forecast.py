"""Puts the memory estimate into the Plan, now that the rows of every step are known."""

from typing import Any

from nbfinetune.plan.hardware.placement import Placement
from nbfinetune.plan.memory.usage import CUDA_CONTEXT, GIB, HOST_OF_A_CPU_RANK, memory_of
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.schedule import Schedule
from nbfinetune.recipe import Recipe
from nbfinetune.system import free_host_memory


def with_forecast(
    plan: Plan, recipe: Recipe, placement: Placement, config: dict[str, Any], lengths: Any
) -> Plan:
    steps = Schedule.of(recipe.train, plan, lengths).tokens(lengths, plan.max_steps, plan.world_size)
    if not (setting := plan.memory_setting(recipe, config, steps)):
        return plan
    frees = [gpu.free_bytes for gpu in placement.candidates]
    free = min(frees, default=free_host_memory() * recipe.compute.nodes // plan.world_size)
    memory, beside = memory_of(setting, free), 0 if frees else HOST_OF_A_CPU_RANK
    room = min(free - CUDA_CONTEXT, recipe.compute.max_memory or free) if frees else free
    sizes = {"peak": memory.peak + beside, "least": memory.least + beside, "free": room}
    return plan.model_copy(update={"memory_gib": {key: round(size / GIB, 3) for key, size in sizes.items()}})


def shortage(plan: Plan) -> str | None:
    """A warning and no refusal: an estimate must not keep a run that would fit from starting."""
    if not plan.memory_gib or plan.memory_gib["least"] <= plan.memory_gib["free"]:
        return None
    return (
        f"This may not fit: a rank needs about {plan.memory_gib['least']:.1f} GiB, and has "
        f"{plan.memory_gib['free']:.1f}. nbfinetune.estimate(recipe) names the smallest change that would."
    )
