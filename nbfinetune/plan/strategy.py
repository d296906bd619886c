"""Chooses how the ranks share the model, and says why."""

import importlib.util
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware.placement import Placement
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.memory.usage import GIB
from nbfinetune.plan.model_config import stays_quantised
from nbfinetune.plan.plan import Precision
from nbfinetune.plan.trainer_keys import transformers_keys
from nbfinetune.recipe import Compute, Recipe
from nbfinetune.recipe.deepspeed import zero_stage
from nbfinetune.recipe.tasks import TASKS, library_keys, objective_of

DEEPSPEED = ("zero2", "zero3")
_ROOM_FOR_THE_MODEL = 0.8  # of a rank's memory; activations need the rest
_TRAINED_BYTES = 18  # a weight in fp32 and in 16 bits, its gradient, and Adam's two moments


def asked_strategy(compute: Compute) -> str:
    """`auto` only if nothing in the section implies another."""
    if compute.deepspeed:
        return f"zero{zero_stage(compute.deepspeed)}"
    return "zero3" if compute.offload and compute.strategy == "auto" else compute.strategy


def check_strategy(recipe: Recipe, placement: Placement, precision: Precision) -> None:
    compute, strategy = recipe.compute, asked_strategy(recipe.compute)
    if compute.deepspeed and compute.strategy not in ("auto", strategy):
        raise InputError(
            f"compute.strategy is {compute.strategy}, but compute.deepspeed asks for {strategy}. Remove one."
        )
    if compute.deepspeed and compute.offload:
        raise InputError("compute.offload: with your own DeepSpeed JSON, set offload_optimizer in that.")
    if compute.offload and strategy not in DEEPSPEED:
        raise InputError(f"compute.offload: {strategy} does not offload. Use `strategy: zero2` or `zero3`.")
    if strategy == "zero3" and recipe.task and TASKS[recipe.task].on_policy:
        raise InputError(
            "compute.strategy: zero3 cannot sample completions, which GRPO needs. Use fsdp or zero2."
        )
    if strategy not in ("auto", "ddp"):
        _refuse(strategy, _against_sharding(recipe, recipe.task, {}))
    if compute.deepspeed:
        _check_json_agrees(recipe, compute.deepspeed, placement, precision)


def _has_deepspeed() -> bool:
    return importlib.util.find_spec("deepspeed") is not None


def _refuse(strategy: str, obstacle: str | None) -> None:
    if obstacle:
        raise InputError(f"compute.strategy: {strategy} cannot be used: {obstacle}. Change that, or use ddp.")


def _check_json_agrees(
    recipe: Recipe, config: dict[str, Any], placement: Placement, precision: Precision
) -> None:
    train = recipe.train
    batch, accumulation = train.per_device_train_batch_size, train.gradient_accumulation_steps
    ours = {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_accumulation_steps": accumulation,
        "train_batch_size": batch * accumulation * placement.ranks,
        "gradient_clipping": train.max_grad_norm,
        "bf16.enabled": precision == "bf16",
        "fp16.enabled": precision == "fp16",
    }
    for key, value in ours.items():
        theirs: Any = config
        for part in key.split("."):
            theirs = theirs.get(part, "auto") if isinstance(theirs, dict) else theirs
        if theirs not in ("auto", value):
            raise InputError(
                f"compute.deepspeed: {key} is {theirs}, but the recipe makes it {value}. "
                'Write "auto" in the JSON, and set it under `train:`.'
            )


def _against_sharding(recipe: Recipe, task: str | None, config: dict[str, Any]) -> str | None:
    if task and objective_of(task, recipe.train).has_reference:
        for key in library_keys(task, recipe.train).keys() - transformers_keys():
            return f"train.{key} needs TRL's own trainer, whose reference model is not sharded"
    if recipe.load_in_4bit or stays_quantised(config):
        return "quantised weights (load_in_4bit, or a quantised model) are not sharded"
    if recipe.engine == "unsloth":
        return "`engine: unsloth` keeps the whole model on each rank"
    if recipe.train.optim not in ("adamw_torch", "adamw_torch_fused"):
        return f"train.optim is {recipe.train.optim}, and only adamw_torch and adamw_torch_fused are sharded"
    for key, value in recipe.train.passed_through.items():
        if value and key.startswith("torch_compile"):
            return f"a sharded model is not compiled (train.{key})"
    return None


def choose_strategy(
    recipe: Recipe, placement: Placement, config: dict[str, Any], task: str, precision: Precision
) -> tuple[str, str]:
    """`config` is the model's config.json."""
    strategy, obstacle = asked_strategy(recipe.compute), _against_sharding(recipe, task, config)
    if strategy in DEEPSPEED and not _has_deepspeed():
        raise InputError(
            f"compute.strategy: {strategy} needs DeepSpeed. Install nbfinetune's `deepspeed` extra, "
            "or use `strategy: fsdp`."
        )
    if strategy != "auto":
        _refuse(strategy, None if strategy == "ddp" else obstacle)
        return strategy, "the recipe asks for it"
    if placement.ranks == 1:
        return "ddp", "there is one rank"
    # Total memory, not what is free now: the same recipe on the same machine gets the same plan.
    limits = [gpu.total_bytes for gpu in placement.candidates]
    limits += [recipe.compute.max_memory] if recipe.compute.max_memory else []
    if not limits:
        return "ddp", "the run is on the CPU"
    if not (shape := Shape.of(config)):
        return "ddp", "the model's config does not tell its size"
    each = (4 if precision == "fp32" else 2) if recipe.lora else _TRAINED_BYTES
    need = shape.parameters * (0.6 if recipe.load_in_4bit else each)
    sizes = f"the whole model takes about {need / GIB:.3g} GiB, and a rank has {min(limits) / GIB:.3g}"
    if need <= _ROOM_FOR_THE_MODEL * min(limits):
        return "ddp", sizes
    return ("ddp", f"{obstacle}, though {sizes}") if obstacle else ("fsdp", sizes)
