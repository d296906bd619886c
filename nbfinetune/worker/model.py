"""Loads the base model and gives it its adapter."""

from pathlib import Path
from typing import Any

import torch

from nbfinetune.errors import InputError
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Lora, Recipe
from nbfinetune.runs.folder import RunFolder

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def model_class(plan: Plan) -> tuple[Any, dict[str, Any]]:
    """The Transformers class for the plan's task, and what that task adds to the model's config."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM, {}


def empty_model(folder: Path, recipe: Recipe, plan: Plan) -> Any:
    """The model's layers, with no weights."""
    from transformers import AutoConfig

    cls, extra = model_class(plan)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code, **extra)
    with torch.device("meta"):
        return cls.from_config(config, trust_remote_code=recipe.trust_remote_code)


def load_base(folder: Path, recipe: Recipe, plan: Plan, **options: Any) -> Any:
    cls, extra = model_class(plan)
    try:
        return cls.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code, **extra, **options)
    except ValueError as error:
        if "Unrecognized configuration class" in str(error):
            raise InputError(
                f"model: {plan.model_name} is not a kind of model that the task {plan.task} can train. "
                "Choose a decoder-only language model."
            ) from None
        raise


def lora_settings(lora: Lora) -> dict[str, Any]:
    """Keyword arguments for PEFT's LoraConfig."""
    alpha = lora.lora_alpha or lora.r
    return {
        "r": lora.r,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": lora.lora_dropout,
        "target_modules": "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules,
        "modules_to_save": lora.modules_to_save or None,
        "use_rslora": lora.use_rslora,
        "use_dora": lora.use_dora,
        "init_lora_weights": lora.init_lora_weights,
    }


def load_trainable(folder: RunFolder, recipe: Recipe, plan: Plan, device: torch.device) -> Any:
    """The model as training starts with it. What is trained is fp32; what is frozen has the plan's precision."""
    from transformers import BitsAndBytesConfig, set_seed

    options: dict[str, Any] = {"dtype": DTYPES[plan.precision] if recipe.lora else torch.float32}
    if device.type != "cpu" or recipe.load_in_4bit:
        options["device_map"] = {"": device}
    if recipe.load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=DTYPES[plan.precision],
        )
    set_seed(recipe.train.seed)
    model = load_base(plan.base_dir(folder), recipe, plan, **options)
    set_seed(recipe.train.seed)
    return trainables_in_fp32(_with_adapter(model, folder, recipe).train())


def _with_adapter(model: Any, folder: RunFolder, recipe: Recipe) -> Any:
    from peft import LoraConfig, PeftModel, get_peft_model

    lora = recipe.lora
    if folder.first_adapter.is_dir():
        config = LoraConfig.from_pretrained(folder.first_adapter)
        if lora and "lora_dropout" in lora.model_fields_set:
            config.lora_dropout = lora.lora_dropout
        model = PeftModel.from_pretrained(model, folder.first_adapter, config=config, is_trainable=True)
        return model if lora else model.merge_and_unload().requires_grad_(True)
    if not lora:
        return model
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora_settings(lora)))


def trainables_in_fp32(model: Any) -> Any:
    """In 16 bits most of an optimizer's updates are lost to rounding."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model
