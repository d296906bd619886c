"""The checks of a recipe that need torch. They run before any weights are downloaded or loaded."""

import importlib.util
import re
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.engine import takes_loss_from_trl
from nbfinetune.plan.fast_support import adapts_head
from nbfinetune.plan.hub import ModelFiles, earlier_run
from nbfinetune.plan.memory.projections import EXPERT_NAMES
from nbfinetune.plan.model_config import expert_count, stays_quantised
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.trainer_keys import transformers_keys
from nbfinetune.recipe import Lora, Recipe
from nbfinetune.recipe.tasks import TASKS, library_keys
from nbfinetune.runs.folder import RunFolder

_REPORTERS = {"tensorboard": ("tensorboard", "tensorboardX"), "wandb": ("wandb",)}


def check_trainer_settings(folder: RunFolder, recipe: Recipe, plan: Plan) -> None:
    for name in recipe.train.report_to:
        if not any(map(importlib.util.find_spec, _REPORTERS[name])):
            raise InputError(f"train.report_to: {name} is not installed. Run `pip install {name}`.")
    if not (given := library_keys(plan.task, recipe.train)):
        return
    import dataclasses

    from pydantic import TypeAdapter, ValidationError

    from nbfinetune.train.arguments import arguments_class, training_arguments

    config = arguments_class(recipe, plan, for_trl=True)
    fields = {field.name: field for field in dataclasses.fields(config)}
    types: dict[str, Any] = {name: field.type for name, field in fields.items()}
    if TASKS[plan.task].paired and (losses := given.get("loss_type")):
        # TRL itself would only say so at the first step.
        known = re.findall(r"'(\w+)'", fields["loss_type"].metadata["help"])
        for loss in losses if isinstance(losses, list) else [losses]:
            if known and loss not in known:
                raise InputError(
                    f"train.loss_type: TRL has no {loss!r}. Use one of {', '.join(known)}; "
                    f"or, on its own, {' or '.join(TASKS[plan.task].objectives[1:])}."
                )
    for key, value in given.items():
        if key not in types:
            raise InputError(f"train.{key}: unknown key, to us and to {config.__name__}. Remove it.")
        if types[key] in (bool, int, float, bool | None, int | None, float | None):
            try:
                TypeAdapter(types[key]).validate_python(value, strict=True)
            except ValidationError as error:
                rule = error.errors()[0]["msg"].removeprefix("Input should be ")
                raise InputError(f"train.{key}: must be {rule}, not {value!r}.") from None
    try:
        on_cpu = {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None}
        training_arguments(folder, recipe, plan, for_trl=True, **on_cpu)
    except (ValueError, TypeError) as error:
        raise InputError(f"train: TRL refuses one of {', '.join(given)}: {error}") from None


def _check_classifier(recipe: Recipe, model: ModelFiles, plan: Plan) -> None:
    if TASKS[plan.task].classifies and recipe.lora and recipe.lora.init_lora_weights == "loftq":
        raise InputError("lora.init_lora_weights: loftq does not work for a classifier. Remove the key.")
    earlier = earlier_run(recipe.model)
    if model.adapter and earlier and Plan.of(earlier).data["label_names"] != plan.data["label_names"]:
        raise InputError(
            f"model: the adapter of {earlier.name} was trained for another task or other labels. "
            "Merge that run, and give the merged folder as `model`."
        )


def _check_gradients_pass(model: ModelFiles, quantisation: dict[str, Any]) -> None:
    from transformers.quantizers import AutoHfQuantizer

    try:
        can_train = AutoHfQuantizer.from_config(quantisation, pre_quantized=True).is_trainable
    except (ValueError, ImportError):
        can_train = False
    if not can_train:
        raise InputError(
            f"model: the files of {model.name} are quantised with {quantisation.get('quant_method')}, which "
            "cannot be trained here. Use the model's 16-bit release; `load_in_4bit: true` makes that small."
        )


def _check_keys_have_effect(recipe: Recipe, plan: Plan, head_is_adapted: bool) -> None:
    """Some pass-through keys only change a loss that TRL computes."""
    if takes_loss_from_trl(recipe, plan, head_is_adapted):
        return
    given = library_keys(plan.task, recipe.train)
    if given.get("label_smoothing_factor"):
        raise InputError(
            "train.label_smoothing_factor: this run's loss has no label smoothing. Remove the key."
        )
    if plan.data.get("images") and (of_trl := sorted(given.keys() - transformers_keys())):
        raise InputError(
            f"train.{of_trl[0]}: it needs TRL's own loss, which is not used with images. Remove the key."
        )
    if head_is_adapted and (of_trl := sorted(given.keys() - transformers_keys())):
        raise InputError(
            f"lora.target_modules: train.{of_trl[0]} cannot adapt lm_head. Put it under modules_to_save; "
            "or if an earlier adapter has it, merge that first."
        )


def check_model(recipe: Recipe, model: ModelFiles, plan: Plan) -> None:
    config = model.config()
    _check_classifier(recipe, model, plan)
    if stays_quantised(config):
        _check_gradients_pass(model, config["quantization_config"])
    if (earlier := config["adapter_config"]) and earlier.get("peft_type") != "LORA":
        raise InputError(
            f"model: that adapter is {earlier.get('peft_type')}, not LoRA. Merge it with PEFT first."
        )
    _check_keys_have_effect(recipe, plan, adapts_head(recipe, config))
    if not recipe.lora:
        return
    if earlier:
        _check_same_adapter(recipe.lora, earlier)
    elif recipe.lora.target_modules != ["all-linear"] or recipe.lora.modules_to_save or expert_count(config):
        from nbfinetune.model.loading import empty_model
        from nbfinetune.model.lora_targets import Targets

        Targets.of(empty_model(model.base, recipe, plan), recipe.lora)


def _check_same_adapter(lora: Lora, earlier: dict) -> None:
    """A run that goes on from an adapter trains that adapter, so it cannot have another shape."""
    for key in sorted(lora.model_fields_set - {"lora_dropout", "init_lora_weights", "loftq_config"}):
        asked, had = getattr(lora, key), earlier.get(key)
        if isinstance(asked, list):
            stacks = _endings(earlier.get("target_parameters") or []) if key == "target_modules" else set()
            spellings = stacks.union(*(EXPERT_NAMES.get(stack, ()) for stack in stacks))
            same = asked == ["all-linear"] or _endings(asked) - spellings == _endings(had or []) - spellings
        else:
            same = asked in (had, None)
        if not same:
            raise InputError(
                f"lora.{key} is {asked}, but the adapter to go on from has {had}. Remove the key, "
                "or merge that adapter and give the merged folder as `model`."
            )


def _endings(names: list[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}
