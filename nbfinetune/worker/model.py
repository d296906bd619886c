"""Loads the base model and gives it its adapter."""

from pathlib import Path
from typing import Any

import torch

from nbfinetune.errors import InputError
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Lora, Recipe
from nbfinetune.runs.folder import RunFolder
from nbfinetune.worker.compat import keep_four_bits_trainable
from nbfinetune.worker.stop_tokens import token_rows

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def model_class(plan: Plan) -> tuple[Any, dict[str, Any]]:
    """The Transformers class for the plan's task, and what that task adds to the model's config."""
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    if plan.task != "classify":
        return AutoModelForCausalLM, {}
    names = plan.data["label_names"]
    return AutoModelForSequenceClassification, {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        "pad_token_id": plan.data["pad_token_id"],
        "problem_type": "single_label_classification",
    }


def empty_model(folder: Path, recipe: Recipe, plan: Plan, **options: Any) -> Any:
    """The model's layers, with no weights."""
    from transformers import AutoConfig

    cls, extra = model_class(plan)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code, **extra)
    with torch.device("meta"):
        return cls.from_config(config, trust_remote_code=recipe.trust_remote_code, **options)


def load_base(folder: Path, recipe: Recipe, plan: Plan, **options: Any) -> Any:
    cls, extra = model_class(plan)
    if plan.task == "classify":
        options["ignore_mismatched_sizes"] = True  # the model may have a head for other labels
    try:
        model = cls.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code, **extra, **options)
    except ValueError as error:
        if "Unrecognized configuration class" in str(error):
            raise InputError(
                f"model: {plan.model_name} is not a kind of model that the task {plan.task} can train. "
                "Choose a decoder-only language model."
            ) from None
        raise
    return keep_four_bits_trainable(model)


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


def four_bits(compute_dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def load_trainable(folder: RunFolder, recipe: Recipe, plan: Plan, device: torch.device) -> Any:
    """The model as training starts: what is trained in fp32, what is frozen in the plan's precision."""
    from transformers import set_seed

    options: dict[str, Any] = {"dtype": DTYPES[plan.precision] if recipe.lora else torch.float32}
    if device.type != "cpu" or recipe.load_in_4bit:
        options["device_map"] = {"": device}
    if recipe.load_in_4bit:
        options["quantization_config"] = four_bits(DTYPES[plan.precision])
    set_seed(recipe.train.seed)
    model = load_base(plan.base_dir(folder), recipe, plan, **options)
    set_seed(recipe.train.seed)
    return trainables_in_fp32(with_adapter(model, folder, recipe, plan).train())


def empty_trainable(folder: RunFolder, recipe: Recipe, plan: Plan) -> Any:
    """The layers and types that `load_trainable` gives, with no weights."""
    dtype = DTYPES[plan.precision] if recipe.lora else torch.float32
    model = empty_model(plan.base_dir(folder), recipe, plan, dtype=dtype)
    return trainables_in_fp32(with_adapter(model, folder, recipe, plan).to("meta").train())


def with_adapter(model: Any, folder: RunFolder, recipe: Recipe, plan: Plan) -> Any:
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
    return get_peft_model(model, LoraConfig(**lora_settings(lora) | _task_settings(model, lora, plan)))


def _task_settings(model: Any, lora: Lora, plan: Plan) -> dict[str, Any]:
    if plan.task != "classify":
        rows = token_rows(model, plan.trained_token_ids) if plan.trained_token_ids else None
        return {"task_type": "CAUSAL_LM", "trainable_token_indices": rows}
    # Layers that pretraining lacked start at random, so the adapter must hold them whole.
    body = model.base_model
    new = [name for name, child in model.named_children() if child is not body and list(child.parameters())]
    new += ["pooler"] if getattr(body, "pooler", None) else []
    return {"task_type": "SEQ_CLS", "modules_to_save": [*lora.modules_to_save, *new]}


def has_experts(model: Any) -> bool:
    return any("expert" in name for name, _ in model.named_modules())


def trainables_in_fp32(model: Any) -> Any:
    """In 16 bits most of an optimizer's updates are lost to rounding."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model
