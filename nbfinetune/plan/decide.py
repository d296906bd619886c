"""Makes the Plan."""

import math
from collections.abc import Sequence
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.engine import check_unsloth, choose_engine, choose_precision
from nbfinetune.plan.fork import Fork
from nbfinetune.plan.hardware.placement import Placement, expected_placement
from nbfinetune.plan.hub import ModelFiles, check_model_name
from nbfinetune.plan.memory.tokens import longest_row, pack_length
from nbfinetune.plan.model_config import expert_count, for_data, is_mxfp4, stays_quantised
from nbfinetune.plan.plan import PLAN_VERSION, Plan, Precision
from nbfinetune.plan.strategy import check_strategy, choose_strategy
from nbfinetune.plan.teacher import about_the_teacher
from nbfinetune.plan.trainer_keys import check_objective_keys, check_trainer_keys
from nbfinetune.recipe import Recipe, Train
from nbfinetune.recipe.grpo import prompts_per_step
from nbfinetune.recipe.tasks import TASKS, objective_of
from nbfinetune.system import free_host_memory

_EVALS_PER_RUN = 4
_AUTO_EVAL_TIME = 0.1  # of the training's
_ANY_LENGTH = 2**24  # for a model that names no context, such as a state-space model


def check_before_launch(recipe: Recipe) -> Placement:
    """Every check that needs neither the network, the data nor torch."""
    check_trainer_keys(recipe)
    check_model_name(recipe.model)
    placement = expected_placement(recipe.compute)
    check_strategy(recipe, placement, choose_precision(recipe, placement)[0])
    check_unsloth(recipe, placement)
    if recipe.task and TASKS[recipe.task].on_policy:
        prompts_per_step(recipe.train, placement.ranks)
    if recipe.teacher:
        with about_the_teacher():
            check_model_name(recipe.teacher)
    return placement


def longest_row_allowed(recipe: Recipe, config: dict[str, Any]) -> int:
    """The model's context, or `train.max_length` if that is less."""
    context = config.get("max_position_embeddings") or config.get("n_positions") or _ANY_LENGTH
    if "roberta" in config.get("model_type", ""):
        context -= 2  # its positions start after the padding index
    return min(recipe.train.max_length or context, context)


def count_steps(
    train: Train, units: int, ranks: int, task: str, fork: Fork | None = None
) -> tuple[int, int, int]:
    """The units in a step, the steps in an epoch, and the steps in the run."""
    batch = train.per_device_train_batch_size * train.gradient_accumulation_steps * ranks
    batch = prompts_per_step(train, ranks) if TASKS[task].on_policy else batch
    if fork and fork.keeps_batch:  # on any number of ranks
        batch = fork.plan.global_batch
    per_epoch = math.ceil(units / batch)
    first = fork.first_step if fork else 0
    return (
        batch,
        per_epoch,
        train.max_steps or first + math.ceil(round(train.num_train_epochs * per_epoch, 9)),
    )


def _interval(steps: float | None, max_steps: int) -> int | None:
    return steps and math.ceil(round(steps * max_steps, 9) if steps < 1 else steps)  # type: ignore[return-value]


def _eval_steps(recipe: Recipe, data: dict[str, Any], max_steps: int, per_epoch: int) -> int | None:
    train = recipe.train
    if not data["eval_rows"] or train.eval_strategy != "steps":
        return per_epoch if data["eval_rows"] and train.eval_strategy == "epoch" else None
    count = _EVALS_PER_RUN
    if recipe.data.eval == "auto" and not (train.load_best_model_at_end or train.early_stopping_patience):
        # Rows that nobody asked for must not slow a short run. One takes a third of a trained row's time.
        trained = max_steps / per_epoch * data["train_rows"]
        count = min(count, int(3 * _AUTO_EVAL_TIME * trained / data["eval_rows"]) - 1)
    return _interval(train.eval_steps, max_steps) or (math.ceil(max_steps / count) if count > 0 else None)


def decide(
    recipe: Recipe,
    placement: Placement,
    model: ModelFiles,
    config: dict[str, Any],
    data: dict[str, Any],
    units: int,
    stop_tokens: Sequence[int] = (),
    against_packing: str | None = None,
    fork: Fork | None = None,
) -> Plan:
    """`units` is what an epoch consists of: the number of rows, or of packs.

    `stop_tokens` are those whose own weights the adapter must train, and `against_packing` is why the model
    cannot take unpadded rows.
    """
    train, config = recipe.train, for_data(config, data)
    _check_quantisation(recipe, config)
    if recipe.lora and recipe.lora.vision and not data.get("images"):
        raise InputError(
            "lora.vision: the data has no images, so the vision encoder would learn nothing. Remove the key."
        )
    if recipe.teacher and data.get("images"):
        raise InputError(
            "teacher: distillation takes only text, and the data has images. Use a reward instead."
        )
    if not data["eval_rows"]:
        for key in ("load_best_model_at_end", "early_stopping_patience"):
            if getattr(train, key):
                raise InputError(f"train.{key} needs eval data. Add `eval: 0.1` under `data:`.")
    task, objective = TASKS[data["task"]], objective_of(data["task"], train)
    if train.packing and not task.packs:
        raise InputError(f"train.packing: {objective.title} counts its examples, not packs. Remove the key.")
    check_objective_keys(recipe, data["task"])
    precision, why_precision = choose_precision(recipe, placement)
    strategy, why_strategy = choose_strategy(recipe, placement, config, data["task"], precision)
    if fork:  # its checkpoint has that form
        strategy, why_strategy = fork.plan.strategy, fork.plan.reasons["strategy"]
    engine, why_engine = choose_engine(
        recipe, placement, config, data["task"], strategy, bool(stop_tokens), against_packing
    )
    if is_mxfp4(config) and recipe.load_in_4bit and engine != "fast":
        raise InputError(
            f"load_in_4bit: only `fast` trains on experts in MXFP4, and this run's engine is `{engine}`: "
            f"{why_engine}. Remove the key to train in 16 bits."
        )
    if stop_tokens and strategy == "zero3":
        # PEFT adds the rows to the whole matrix at moments when ZeRO-3 has not gathered it.
        raise InputError(
            "compute.strategy: a stop or special token is untrained, and zero3 cannot train its rows alone. "
            "Use fsdp or zero2, or add `modules_to_save: [lm_head]` under `lora:`."
        )
    global_batch, steps_per_epoch, max_steps = count_steps(train, units, placement.ranks, data["task"], fork)
    if min(global_batch, units) < objective.fewest_examples:
        raise InputError(
            f"train.per_device_train_batch_size: {objective.title} compares the rows of a step, and so needs "
            f"at least {objective.fewest_examples} in each. Raise it, or gradient_accumulation_steps."
        )
    checkpointing = checkpoints_activations(
        recipe, placement, config, precision, longest_row(recipe, data["longest"]), data["task"]
    )
    with_lora, in_full = objective.learning_rates
    default_rate = with_lora if recipe.lora else in_full
    plan = Plan(
        version=PLAN_VERSION,
        engine=engine,
        device="cuda" if placement.on_gpu else "cpu",
        precision=precision,
        strategy=strategy,
        world_size=placement.ranks,
        reasons={"engine": why_engine, "precision": why_precision, "strategy": why_strategy},
        model_name=model.name,
        model_commit=model.commit,
        model_dir=str(model.pretrained),
        task=data["task"],
        data=data,
        max_length=longest_row_allowed(recipe, config),
        global_batch=global_batch,
        steps_per_epoch=steps_per_epoch,
        max_steps=max_steps,
        warmup_steps=train.warmup_steps or math.ceil(round(train.warmup_ratio * max_steps, 9)),
        eval_steps=_eval_steps(recipe, data, max_steps, steps_per_epoch),
        save_steps={"steps": _interval(train.save_steps, max_steps), "epoch": steps_per_epoch, "no": None}[
            train.save_strategy
        ],
        learning_rate=default_rate if train.learning_rate is None else train.learning_rate,
        gradient_checkpointing=checkpointing,
        trained_token_ids=list(stop_tokens),
    )
    return fork.continued(plan) if fork else plan


def _check_quantisation(recipe: Recipe, config: dict[str, Any]) -> None:
    if stays_quantised(config) and not recipe.lora:
        raise InputError("lora: the model's files are quantised, and only an adapter can be trained on them.")


def _activations_fit(
    recipe: Recipe, placement: Placement, config: dict[str, Any], precision: Precision, longest: int
) -> bool:
    """Whether `trl` and `unsloth` can surely do without recomputing. When in doubt, they recompute."""
    hidden, layers = config.get("hidden_size"), config.get("num_hidden_layers")
    if not (hidden and layers) or expert_count(config):
        return False
    mlp = config.get("intermediate_size") or 4 * hidden
    number = 4 if precision == "fp32" else 2
    weights = layers * hidden * (4 * hidden + 3 * mlp) + 2 * hidden * config.get("vocab_size", 0)
    row = pack_length(recipe.train, longest) if recipe.train.packing else longest
    # With PEFT a layer keeps about 24 values a token per hidden unit, and 8 per unit of the MLP.
    activations = recipe.train.per_device_train_batch_size * row * layers * (24 * hidden + 8 * mlp) * number
    frees = [gpu.free_bytes for gpu in placement.candidates] or [free_host_memory() // placement.ranks]
    free = min(*frees, recipe.compute.max_memory or math.inf)
    return weights * (number if recipe.lora else 18) + activations < 0.7 * free


def checkpoints_activations(
    recipe: Recipe,
    placement: Placement,
    config: dict[str, Any],
    precision: Precision,
    longest: int,
    task: str,
) -> bool:
    if recipe.train.gradient_checkpointing is not None:
        return recipe.train.gradient_checkpointing
    return not _activations_fit(recipe, placement, config, precision, longest * TASKS[task].rows_per_example)
