"""Gets a run ready, once: the model's files, the checks that need torch, the tokens, and the Plan."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nbfinetune.plan.decide import decide, longest_row_allowed
from nbfinetune.plan.fast_support import fuses
from nbfinetune.plan.fingerprint import check_model_unchanged, fingerprint, read_ahead, weight_files
from nbfinetune.plan.fork import Fork
from nbfinetune.plan.hardware.placement import Placement, place, visible_gpus
from nbfinetune.plan.hub import ModelFiles, earlier_run, fetch_model, fetch_weights
from nbfinetune.plan.memory.tokens import pack_length
from nbfinetune.plan.model_config import towers
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.teacher import teacher_files
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import TASKS, library_keys, objective_of, setting_of
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import link_or_copy, read_json, whole_folder
from nbfinetune.runs.folder import UPLOADS, Attempt, RunFolder
from nbfinetune.runs.status import status_of


def prepare_run(folder: RunFolder, attempt: Attempt) -> None:
    log = EventLog(attempt.preparation)
    if plan := Plan.read(folder):
        # A resume keeps its plan and its tokens. Only the hub's cache may have been emptied since.
        if not folder.base.is_dir():
            fetch_weights(plan.model_name, plan.model_commit, Path(plan.model_dir))
            check_model_unchanged(plan)
        fetch_teacher(folder, plan.data)
        return

    recipe, fork = folder.recipe(), Fork.of(folder)
    reading = read_ahead(Path(recipe.model))  # if it is a folder
    model, data = model_and_data(folder, recipe, log)
    # The supervisor has left us just the run's GPUs, numbered from 0.
    gpus = visible_gpus()
    placement = place(recipe.compute.model_copy(update={"gpus": len(gpus)}), gpus)
    # A draft, so that mistakes are found before the weights are downloaded. It is final once they are read.
    plan = plan_for(folder, recipe, model, data, placement)
    from nbfinetune.prepare.checks import check_trainer_settings

    check_trainer_settings(folder, recipe, plan)
    _announce_data(log, recipe, plan)
    if plan.engine == "fast" and not fuses(model.config()):
        from nbfinetune.model.loading import class_and_config
        from nbfinetune.prepare.packing_check import against_packing

        log.phase("checking the model")
        kind, config = class_and_config(model.base, recipe, plan)
        if why := against_packing(kind, config, with_lora=bool(recipe.lora), on_gpu=placement.on_gpu):
            plan = plan_for(folder, recipe, model, data, placement, against_packing=why)

    if model.base == model.pretrained:
        if model.commit and not folder.fetched.exists():
            log.phase("downloading")
        fetch_weights(model.name, model.commit, model.pretrained)
    fetch_teacher(folder, data)
    if fork:
        is_sent_anew = (folder.path / UPLOADS).is_dir()  # over ssh
        if not (folder.base.is_dir() or is_sent_anew):
            check_model_unchanged(fork.plan)
        same = " It has that run's rows; to read the files again, give `data`." * fork.keeps_data
        log.note(f"Forked from {fork.parent} at step {fork.step:,}, with its optimizer's state.{same}")
        tokens = fork.plan.trained_token_ids
    else:
        from nbfinetune.prepare.stop_tokens import untrained_tokens

        _take_starting_weights(folder, recipe, plan, model, log)
        tokens = untrained_tokens(folder, recipe, plan)
    if set(tokens) - set(data.get("special_token_ids", [])):
        log.note("The base model never learned the token that ends an answer, so the adapter trains it too.")
    if tokens:
        plan = plan_for(folder, recipe, model, data, placement, tokens)
    if not model.commit and weight_files(model.pretrained):
        reading.join()
        plan = plan.model_copy(update={"model_fingerprint": fingerprint(model.pretrained)})
    _announce_plan(log, recipe, plan)
    plan.write(folder)


def model_and_data(folder: RunFolder, recipe: Recipe, log: EventLog) -> tuple[ModelFiles, dict[str, Any]]:
    """The model's small files, and what tokenising found. For a Slurm job both were got before it began."""
    if fetched := read_json(folder.fetched):
        files = fetched["model"]
        paths = {key: files[key] and Path(files[key]) for key in files.keys() - {"name", "commit"}}
        return ModelFiles(**files | paths), fetched["data"]
    for name in filter(None, (recipe.model, recipe.teacher)):
        if (earlier := earlier_run(name)) and not status_of(earlier).ended:
            log.phase(f"waiting for {earlier.name}")
            while not status_of(earlier).ended:
                time.sleep(0.5)
    log.phase("downloading")
    fork = Fork.of(folder)
    model = fetch_model(
        recipe.model,
        fork.plan.model_commit if fork and fork.plan.model_name == recipe.model else recipe.revision,
    )
    if fork and fork.keeps_data:
        return model, fork.plan.data
    if fork:
        recipe = _read_as_the_parent(recipe, fork)
    log.phase("tokenising")
    from nbfinetune.data.prepare import prepare

    with whole_folder(folder.data) as draft:
        prepared = prepare(
            recipe, model.tokenizer, draft, longest_row_allowed(recipe, model.config()), log.phase
        )
    if not TASKS[prepared.task].on_policy:
        return model, asdict(prepared)
    from nbfinetune.prepare.grpo import checked_for_grpo

    return model, checked_for_grpo(folder, recipe, asdict(prepared))


def _read_as_the_parent(recipe: Recipe, fork: Fork) -> Recipe:
    """With the classes that the head has. Rows that the parent trained on cannot be held out any more."""
    data, before = recipe.data, fork.plan.data
    if before["label_names"]:
        data = data.model_copy(update={"label_names": before["label_names"]})
    if data.eval == "auto" and not before["eval_rows"] and not fork.changes("data.source"):
        data = data.model_copy(update={"eval": None})
    return recipe.model_copy(update={"data": data})


def fetch_teacher(folder: RunFolder, data: dict[str, Any]) -> None:
    if "teacher" in data:
        teacher_files(folder, data["teacher"])


def plan_for(
    folder: RunFolder,
    recipe: Recipe,
    model: ModelFiles,
    data: dict[str, Any],
    placement: Placement,
    stop_tokens: Sequence[int] = (),
    against_packing: str | None = None,
) -> Plan:
    from nbfinetune.data.store.rows import open_rows
    from nbfinetune.plan.schedule import epoch_units
    from nbfinetune.prepare.checks import check_model

    config = model.config()
    pack = pack_length(recipe.train, data["longest"], longest_row_allowed(recipe, config))
    rows = open_rows(folder.data / "train.arrow", data["task"])
    units = len(epoch_units(rows.lengths, recipe.train.packing, pack, data.get("mix", ())))
    plan = decide(
        recipe, placement, model, config, data, units, stop_tokens, against_packing, Fork.of(folder)
    )
    check_model(recipe, model, plan)
    from nbfinetune.prepare.forecast import with_forecast

    return with_forecast(plan, recipe, placement, config, rows.lengths)


def _announce_data(log: EventLog, recipe: Recipe, plan: Plan) -> None:
    data = plan.data
    images = f", {data['images']:,} images" if data.get("images") else ""
    unit = "prompts" if TASKS[plan.task].on_policy else "packs" if recipe.train.packing else "rows"
    held_out = f", {data['eval_rows']:,} held out" if data["eval_rows"] else ""
    log.note(
        f"Data: {data['train_rows']:,} rows ({data['format']}), {data['tokens']:,} tokens{images}{held_out}. "
        f"{plan.max_steps:,} steps of {plan.global_batch} {unit}."
    )
    for note in data.get("notes", []):  # absent if an earlier release tokenised a job that is still queued
        log.note(note)
    for warning in data["warnings"]:
        log.note(warning, "warning")


def _announce_plan(log: EventLog, recipe: Recipe, plan: Plan) -> None:
    from nbfinetune.prepare.forecast import shortage

    if warning := shortage(plan):
        log.note(warning, "warning")
    objective = objective_of(plan.task, recipe.train)
    if not TASKS[plan.task].imitates and not TASKS[plan.task].classifies:
        shown = dict.fromkeys(
            [
                *list(objective.settings)[:4],
                *(k for k in objective.settings if k in recipe.train.passed_through),
            ]
        )
        keys = [f"{key} {setting_of(plan.task, recipe.train, key)}" for key in shown]
        keys += [
            f"loss_type {loss}" for loss in [library_keys(plan.task, recipe.train).get("loss_type")] if loss
        ]
        log.note(f"Objective: {objective.title}, with {', '.join(keys)}.")
    fell_back = recipe.engine not in ("auto", plan.engine)
    log.note(f"Engine: {plan.engine}, because {plan.reasons['engine']}.", "warning" if fell_back else "info")
    log.note(f"Precision: {plan.precision}, because {plan.reasons['precision']}.")
    if plan.world_size > 1 or plan.strategy != "ddp":
        log.note(f"Strategy: {plan.strategy}, because {plan.reasons['strategy']}.")


def _take_starting_weights(
    folder: RunFolder, recipe: Recipe, plan: Plan, model: ModelFiles, log: EventLog
) -> None:
    """Links what an earlier run made into this one's folder, so that its resume cannot change them."""
    own_base = model.base if model.base != model.pretrained else None
    for source, target in ((own_base, folder.base), (model.adapter, folder.first_adapter)):
        shutil.rmtree(target, ignore_errors=True)
        if source:
            with whole_folder(target) as draft:
                for path in filter(Path.is_file, source.iterdir()):
                    link_or_copy(path, draft / path.name)
    if needed := plan.data.get("vocab_size"):
        from nbfinetune.prepare.vocabulary import write_larger_base

        write_larger_base(plan.base_dir(folder), folder.base, needed)
    if model.adapter and towers(model.config()):
        from nbfinetune.model.adapter_files import fit_to_published
        from nbfinetune.model.loading import empty_model

        fit_to_published(folder.first_adapter, empty_model(model.base, recipe, plan))
    if recipe.lora and recipe.lora.init_lora_weights == "loftq" and not model.adapter:
        from nbfinetune.prepare.loftq import write_loftq_start

        log.phase("fitting LoftQ")
        write_loftq_start(folder, recipe, plan)
