"""Chooses the precision and the engine, and says why."""

import importlib.util

from nbfinetune.errors import InputError
from nbfinetune.plan.fast_support import AMPERE, adapts_head, against_fast, unusual_key
from nbfinetune.plan.hardware.placement import Placement
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.model_config import Config, expert_count, towers
from nbfinetune.plan.plan import Plan, Precision
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.schema import Engine
from nbfinetune.recipe.tasks import TASKS, objective_of
from nbfinetune.system import cpu_has_bf16

_STOP_TOKEN = "a stop or special token is untrained, and only `trl` can train its own weights"


def choose_precision(recipe: Recipe, placement: Placement) -> tuple[Precision, str]:
    train = recipe.train
    old = next((gpu for gpu in placement.candidates if gpu.capability < AMPERE), None)
    if not placement.on_gpu:
        if train.fp16 or (train.bf16 and not cpu_has_bf16()):
            key = "fp16" if train.fp16 else "bf16"
            raise InputError(f"train.{key}: this CPU cannot train in {key}. Remove the key to use fp32.")
        return ("bf16", "the recipe asks for it") if train.bf16 else ("fp32", "the run is on the CPU")
    if train.bf16 and old:
        raise InputError(f"train.bf16: the {old.name} has no bf16. Remove the key to use fp16.")
    if train.bf16 or train.fp16:
        return "bf16" if train.bf16 else "fp16", "the recipe asks for it"
    if (train.fp16 if old else train.bf16) is False:
        return "fp32", "the recipe turns 16 bits off"
    return ("fp16", f"the {old.name} has no bf16") if old else ("bf16", "the GPU has it")


def check_unsloth(recipe: Recipe, placement: Placement) -> None:
    if recipe.engine == "unsloth" and (obstacle := _against_unsloth(recipe, placement, recipe.task)):
        raise InputError(f"engine: unsloth cannot be used: {obstacle}. Use `engine: auto`.")


def choose_engine(
    recipe: Recipe,
    placement: Placement,
    config: Config,
    task: str,
    strategy: str = "ddp",
    trains_stop_token: bool = False,
    against_packing: str | None = None,
) -> tuple[Engine, str]:
    """The last two are what preparing the run has found out."""
    only_trl = _STOP_TOKEN if trains_stop_token else None
    not_unsloth = _against_unsloth(recipe, placement, task) or only_trl or _beyond_unsloth(recipe, config)
    if strategy != "ddp":
        not_unsloth = "it keeps the whole model on each rank"
    if recipe.engine == "unsloth" and not_unsloth:
        raise InputError(f"engine: unsloth cannot be used: {not_unsloth}. Use `engine: auto`.")
    if recipe.engine in ("trl", "unsloth"):
        return recipe.engine, "the recipe asks for it"
    not_fast = against_fast(recipe, placement, config, task) or only_trl or against_packing
    if strategy != "ddp" and not Shape.of(config):
        not_fast = not_fast or "the model's config does not tell how much memory a sharded step needs"
    if not not_fast:
        if recipe.engine == "fast":
            return "fast", "the recipe asks for it"
        if not_unsloth or towers(config) or expert_count(config):
            return "fast", "it is the quickest"
        if any(gpu.capability < AMPERE for gpu in placement.candidates):
            return "unsloth", "`fast` has only some of its kernels on this GPU"
        return "fast", "it is the quickest"
    if only_trl:
        return "trl", only_trl
    if not_unsloth:
        return "trl", f"`fast` is out ({not_fast}), and so is `unsloth` ({not_unsloth})"
    if towers(config) or expert_count(config):
        return "trl", f"`fast` is out ({not_fast}), and Unsloth loads towers and experts in its own way"
    return "unsloth", f"`fast` is out ({not_fast})"


def takes_loss_from_trl(recipe: Recipe, plan: Plan, head_is_adapted: bool) -> bool:
    """TRL's losses skip an adapter on the head and get no images. Its reference model cannot be sharded."""
    objective = objective_of(plan.task, recipe.train)
    if plan.engine == "fast" or not objective.trl_config or head_is_adapted or plan.data.get("images"):
        return False
    return plan.strategy == "ddp" or not objective.has_reference


def _beyond_unsloth(recipe: Recipe, config: Config) -> str | None:
    """Unsloth builds the adapter anew, from the keys that a recipe has."""
    if config.get("has_images"):
        return "it is not used for images"
    if adapts_head(recipe, config):
        return "it cannot put an adapter on lm_head"
    if recipe.lora and "embed_tokens" in recipe.lora.target_modules:
        return "it would train embed_tokens in full, and not put an adapter on it"
    if not (earlier := config.get("adapter_config")):
        return None
    if not recipe.lora:
        return "it cannot fully fine-tune from an adapter"
    if not isinstance(earlier.get("target_modules"), list):
        return "it cannot train an adapter that names its layers by a pattern"
    key = unusual_key(earlier | {"target_parameters": None}, ("rank_pattern", "alpha_pattern", "lora_bias"))
    return f"it cannot train an adapter that has {key}" if key else None


def _against_unsloth(recipe: Recipe, placement: Placement, task: str | None) -> str | None:
    if not placement.on_gpu:
        return "it needs a GPU"
    if importlib.util.find_spec("unsloth") is None:
        return "it is not installed; it comes with nbfinetune's `unsloth` extra"
    if task and not TASKS[task].imitates:
        return f"it is not used for the task {task}"
    if recipe.train.bf16 is False and not recipe.train.fp16:
        return "it chooses its own precision"
    return None
