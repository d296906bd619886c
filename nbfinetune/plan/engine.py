"""Chooses the precision and the engine, and says why."""

import importlib.util
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware import Placement
from nbfinetune.plan.plan import Precision
from nbfinetune.plan.trainer_keys import transformers_keys
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.schema import Engine
from nbfinetune.system import cpu_has_bf16

FAST_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
_AMPERE = (8, 0)  # the first GPUs with bf16
_CHANGE_THE_STEP = {"label_smoothing_factor", "torch_compile", "torch_compile_backend", "use_liger_kernel"}
_DROPOUTS = ("attention_dropout", "resid_pdrop", "embd_pdrop")


def choose_precision(recipe: Recipe, placement: Placement) -> tuple[Precision, str]:
    train = recipe.train
    old = next((gpu for gpu in placement.candidates if gpu.capability < _AMPERE), None)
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
    recipe: Recipe, placement: Placement, config: dict[str, Any], task: str, strategy: str = "ddp"
) -> tuple[Engine, str]:
    """`config` is the model's config.json."""
    if strategy != "ddp":
        return "trl", f"the others keep the whole model on each rank, and the strategy is {strategy}"
    not_unsloth = _against_unsloth(recipe, placement, task)
    if recipe.engine == "unsloth" and not_unsloth:
        raise InputError(f"engine: unsloth cannot be used: {not_unsloth}. Use `engine: auto`.")
    if recipe.engine in ("trl", "unsloth"):
        return recipe.engine, "the recipe asks for it"
    if not (not_fast := _against_fast(recipe, placement, config, task)):
        return "fast", "the recipe asks for it" if recipe.engine == "fast" else "it is the quickest"
    if not_unsloth:
        return "trl", f"`fast` is out ({not_fast}), and so is `unsloth` ({not_unsloth})"
    return "unsloth", f"`fast` is out ({not_fast})"


def _against_unsloth(recipe: Recipe, placement: Placement, task: str | None) -> str | None:
    if not placement.on_gpu:
        return "it needs a GPU"
    if importlib.util.find_spec("unsloth") is None:
        return "it is not installed; it comes with nbfinetune's `unsloth` extra"
    if task not in (None, "chat", "text"):
        return f"it is not used for the task {task}"
    if recipe.train.bf16 is False and not recipe.train.fp16:
        return "it chooses its own precision"
    return None


def _against_fast(recipe: Recipe, placement: Placement, config: dict[str, Any], task: str) -> str | None:
    if task not in ("chat", "text"):
        return f"it does not do the task {task}"
    if config.get("model_type") not in FAST_FAMILIES:
        return f"it knows {', '.join(FAST_FAMILIES)} models, not {config.get('model_type')}"
    if recipe.trust_remote_code and "auto_map" in config:
        return "the model brings its own code"
    if "quantization_config" in config:
        return "the model's files are already quantised"
    if config.get("hidden_act", "silu") != "silu" or any(config.get(key) for key in _DROPOUTS):
        return "the model has dropout, or an activation other than SiLU"
    if any(gpu.amd_card for gpu in placement.candidates):
        return "its kernels are written for NVIDIA GPUs"
    if old := next((gpu for gpu in placement.candidates if gpu.capability < _AMPERE), None):
        return f"its kernels need a newer GPU than the {old.name}"
    if recipe.train.fp16:
        return "it does not train in fp16"
    if recipe.lora and "lm_head" in recipe.lora.target_modules:
        return "it cannot put an adapter on lm_head"
    for key, value in recipe.train.passed_through.items():
        if (value and key in _CHANGE_THE_STEP) or key not in transformers_keys():
            return f"it cannot honour train.{key}"
    return None
