"""A run's settings as Transformers' or TRL's own class, which checks the pass-through keys."""

from importlib import import_module
from typing import Any

from nbfinetune.compat import checkpointing_settings
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import library_keys, objective_of
from nbfinetune.runs.folder import RunFolder


def arguments_class(recipe: Recipe, plan: Plan, for_trl: bool) -> Any:
    if not (for_trl and (config := objective_of(plan.task, recipe.train).trl_config)):
        return import_module("transformers").TrainingArguments
    kind = getattr(import_module("trl"), config)
    # A sharding strategy places the model itself.
    return kind if plan.strategy == "ddp" else type(config, (kind,), {"place_model_on_device": False})


def training_arguments(folder: RunFolder, recipe: Recipe, plan: Plan, for_trl: bool, **changes: Any) -> Any:
    train, config = recipe.train, objective_of(plan.task, recipe.train).trl_config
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
        "per_device_train_batch_size": train.per_device_train_batch_size,
        **checkpointing_settings(plan.gradient_checkpointing and plan.engine != "fast"),
    }
    kind = arguments_class(recipe, plan, for_trl)
    if not (for_trl and config):
        return kind(**settings | library_keys(plan.task, train) | changes)
    settings["max_length"] = None  # the rows are tokenised, masked and cut already
    if config == "SFTConfig":
        settings["dataset_kwargs"] = {"skip_prepare_dataset": True}
    else:
        settings["disable_dropout"] = not (recipe.lora and recipe.lora.lora_dropout)
    return kind(**settings | train.passed_through | changes)
