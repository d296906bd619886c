"""The Trainer's arguments for a Plan."""

from typing import Any

from nbfinetune.compat import checkpointing_settings
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.runs.folder import RunFolder


def trainer_settings(folder: RunFolder, recipe: Recipe, plan: Plan) -> dict[str, Any]:
    train = recipe.train
    settings = {
        "output_dir": str(folder.checkpoints),
        "run_name": folder.name,
        "max_steps": plan.max_steps,
        "learning_rate": plan.learning_rate,
        "lr_scheduler_type": train.lr_scheduler_type,
        "warmup_steps": plan.warmup_steps,
        "optim": train.optim,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "seed": train.seed,
        "use_cpu": plan.device == "cpu",
        "bf16": plan.precision == "bf16",
        "fp16": plan.precision == "fp16",
        "report_to": train.report_to or "none",
        "logging_steps": train.logging_steps,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "per_device_train_batch_size": train.per_device_train_batch_size,
        # The Trainer gets one whole optimizer step at a time (see steps.py) ...
        "gradient_accumulation_steps": 1,
        # ... and is told when to evaluate and save (see flow.py).
        "eval_strategy": "no",
        "save_strategy": "no",
        **checkpointing_settings(plan.gradient_checkpointing and plan.engine != "fast"),
    }
    return settings | train.passed_through


def sft_settings(folder: RunFolder, recipe: Recipe, plan: Plan) -> dict[str, Any]:
    """For TRL's SFTConfig. The rows are tokenised, masked and cut already."""
    ready = {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
    return trainer_settings(folder, recipe, plan) | ready


def dpo_settings(folder: RunFolder, recipe: Recipe, plan: Plan) -> dict[str, Any]:
    """For TRL's DPOConfig, which would turn off a dropout that the recipe asks for."""
    keeps_dropout = bool(recipe.lora and recipe.lora.lora_dropout)
    return {"max_length": None, "disable_dropout": not keeps_dropout} | trainer_settings(folder, recipe, plan)
