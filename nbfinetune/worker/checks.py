"""The checks of a recipe that need torch. They run before any weights are downloaded or loaded."""

import difflib
import importlib.util
import json
import re
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.hub import ModelFiles, earlier_run
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Lora, Recipe
from nbfinetune.runs.folder import RunFolder

_REPORTERS = {"tensorboard": ("tensorboard", "tensorboardX"), "wandb": ("wandb",)}


def check_trainer_settings(folder: RunFolder, recipe: Recipe, plan: Plan) -> None:
    for name in recipe.train.report_to:
        if not any(map(importlib.util.find_spec, _REPORTERS[name])):
            raise InputError(f"train.report_to: {name} is not installed. Run `pip install {name}`.")
    if not (given := recipe.train.passed_through):
        return
    import dataclasses

    import trl
    from pydantic import TypeAdapter, ValidationError

    from nbfinetune.worker.arguments import trainer_settings

    config = trl.DPOConfig if plan.task == "prefer" else trl.SFTConfig
    fields = {field.name: field for field in dataclasses.fields(config)}
    types: dict[str, Any] = {name: field.type for name, field in fields.items()}
    if plan.task == "prefer" and (losses := given.get("loss_type")):
        # TRL itself would only say so at the first step.
        known = re.findall(r"'(\w+)'", fields["loss_type"].metadata["help"])
        for loss in losses if isinstance(losses, list) else [losses]:
            if known and loss not in known:
                raise InputError(f"train.loss_type: TRL has no {loss!r}. Use one of {', '.join(known)}.")
    for key, value in given.items():
        if key not in types:
            raise InputError(f"train.{key}: unknown key, to us and to TRL's {config.__name__}. Remove it.")
        if types[key] in (bool, int, float, bool | None, int | None, float | None):
            try:
                TypeAdapter(types[key]).validate_python(value, strict=True)
            except ValidationError as error:
                rule = error.errors()[0]["msg"].removeprefix("Input should be ")
                raise InputError(f"train.{key}: must be {rule}, not {value!r}.") from None
    try:
        on_cpu = {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None}
        config(**trainer_settings(folder, recipe, plan) | on_cpu)
    except (ValueError, TypeError) as error:
        raise InputError(f"train: TRL refuses one of {', '.join(given)}: {error}") from None


def _check_classifier(recipe: Recipe, model: ModelFiles, plan: Plan) -> None:
    if plan.task == "classify" and recipe.lora and recipe.lora.init_lora_weights == "loftq":
        raise InputError("lora.init_lora_weights: loftq does not work for a classifier. Remove the key.")
    earlier = earlier_run(recipe.model)
    if model.adapter and earlier and Plan.of(earlier).data["label_names"] != plan.data["label_names"]:
        raise InputError(
            f"model: the adapter of {earlier.name} was trained for another task or other labels. "
            "Merge that run, and give the merged folder as `model`."
        )


def check_adapter(recipe: Recipe, model: ModelFiles, plan: Plan) -> None:
    _check_classifier(recipe, model, plan)
    if not recipe.lora:
        return
    if plan.task == "prefer" and "lm_head" in recipe.lora.target_modules:
        raise InputError("lora.target_modules: DPO cannot adapt lm_head. Put it under modules_to_save.")
    if model.adapter:
        _check_same_adapter(recipe.lora, json.loads((model.adapter / "adapter_config.json").read_bytes()))
    elif recipe.lora.target_modules != ["all-linear"] or recipe.lora.modules_to_save:
        _check_layers_exist(recipe, recipe.lora, model, plan)


def _check_same_adapter(lora: Lora, earlier: dict) -> None:
    """A run that goes on from an adapter trains that adapter, so it cannot have another shape."""
    for key in sorted(lora.model_fields_set - {"lora_dropout", "init_lora_weights", "loftq_config"}):
        asked, had = getattr(lora, key), earlier.get(key)
        if isinstance(asked, list):
            same = asked == ["all-linear"] or _endings(asked) == _endings(had or [])
        else:
            same = asked in (had, None)
        if not same:
            raise InputError(
                f"lora.{key} is {asked}, but the adapter to go on from has {had}. Remove the key, "
                "or merge that adapter and give the merged folder as `model`."
            )


def _endings(names: list[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}


def _check_layers_exist(recipe: Recipe, lora: Lora, model: ModelFiles, plan: Plan) -> None:
    """PEFT is content if any one name matches, and so trains less than was asked without a word."""
    from nbfinetune.worker.model import empty_model

    skeleton = empty_model(model.base, recipe, plan)
    names = [name for name, _ in skeleton.named_modules()]
    # A mixture of experts keeps all its experts' weights in one parameter, which PEFT takes by name.
    fused = [name for name, parameter in skeleton.named_parameters() if parameter.ndim == 3]
    if fused and skeleton.config.model_type == "mixtral":
        fused += ["w1", "w2", "w3"]
    leaves = {name for name, module in skeleton.named_modules() if hasattr(module, "weight")}
    offered = sorted(_endings([*leaves, *fused]))
    for key, known in (("target_modules", names + fused), ("modules_to_save", names)):
        for wanted in getattr(lora, key):
            if wanted != "all-linear" and not any(f".{name}".endswith(f".{wanted}") for name in known):
                close = difflib.get_close_matches(wanted, offered, 1)
                hint = f" Did you mean {close[0]}?" if close else ""
                raise InputError(
                    f"lora.{key}: {wanted!r} matches no layer of {model.name}.{hint} "
                    f"Its layers are {', '.join(offered)}."
                )
