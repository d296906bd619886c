"""Rollouts outside training: a few for the preview, and both models' for an evaluation."""

from contextlib import closing
from typing import Any

import numpy as np
import torch

from nbfinetune.data import preview as data_preview
from nbfinetune.data.prepare import prepared_folder
from nbfinetune.data.store.images import ImageStore
from nbfinetune.data.store.rows import Row, images_of, open_rows
from nbfinetune.data.template.tokenizer import load_tokenizer
from nbfinetune.inference.rollouts import Rollouts, shown
from nbfinetune.inference.teacher import Teacher, load_frozen
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import base_and_tuned, tokenizer_of, vision_of
from nbfinetune.model.served import placement
from nbfinetune.model.vision import FeatureCache, Vision
from nbfinetune.plan.decide import longest_row_allowed
from nbfinetune.plan.hub import fetch_model, fetch_weights
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.teacher import teacher_files
from nbfinetune.progress import progress
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import load_recipe
from nbfinetune.runs.rollouts import best_first
from nbfinetune.system import free_host_memory, usable_cores

_PREVIEWED_PROMPTS, _PREVIEWED_COMPLETIONS = 3, 4
_MOST_PARAMETERS_ON_A_CPU = 2e9
_PROMPTS_AT_ONCE = 64


def preview(recipe: dict[str, Any], limit: int | None) -> dict[str, Any]:
    """The data's preview, with `rollouts` of its first prompts."""
    facts, loaded = data_preview.preview(recipe, limit), load_recipe(recipe)
    files = fetch_model(loaded.model, loaded.revision)
    if why_not := _against_sampling(loaded, Shape.of(files.config())):
        return facts | {"notes": [*facts["notes"], f"No completions are shown, since {why_not}."]}
    max_length = longest_row_allowed(loaded, files.config())
    with prepared_folder(loaded, files.tokenizer, max_length) as (folder, prepared):
        stored, tokenizer = (
            open_rows(folder / "train.arrow", prepared.task),
            load_tokenizer(loaded, folder / "tokenizer"),
        )
        count = min(len(facts["examples"]), _PREVIEWED_PROMPTS)
        rows = [(stored[n], (loaded.train.seed, 0, n)) for n in range(count)]
        store = ImageStore(folder)
    with closing(Rollouts(loaded, vars(prepared), tokenizer, max_length, usable_cores())) as rollouts:
        weights = (
            files.base
            if files.base != files.pretrained
            else fetch_weights(files.name, files.commit, files.pretrained)
        )
        model, settings = load_frozen(weights, files.adapter, loaded, **placement(weights)), rollouts.settings
        vision = (
            Vision.of(model, folder / "tokenizer", store.open, FeatureCache()) if prepared.images else None
        )
        count = min(settings.num_generations, _PREVIEWED_COMPLETIONS)
        groups = rollouts.sample(model, rows, count, settings.temperature, vision=vision)
        rollouts.score(groups, 0, loaded.train.max_steps or 1)
    found = [best_first(shown(group, vision)) for group in groups]
    return facts | {"rollouts": found, "warnings": facts["warnings"] + _doubts(found)}


def _against_sampling(recipe: Recipe, shape: Shape | None) -> str | None:
    if recipe.compute.slurm is not None or recipe.compute.host:
        return "the run is for another machine. Preview it without `compute` to sample here"
    size, on_gpu = shape.parameters if shape else 0, torch.cuda.is_available()
    if on_gpu and size * (0.7 if recipe.load_in_4bit else 2.2) > torch.cuda.mem_get_info()[0]:
        return "the model does not fit in the GPU's free memory"
    if not on_gpu and (size > _MOST_PARAMETERS_ON_A_CPU or 2.2 * size > free_host_memory()):
        return "the model is too large to try on this CPU"
    return None


def _doubts(groups: list[dict[str, Any]]) -> list[str]:
    every, doubts = [one for group in groups for one in group["completions"]], []
    if all(one["truncated"] for one in every):
        doubts.append("All of these completions were cut off. Consider a larger train.max_completion_length.")
    if every[0]["rewards"] and all(one["reward"] is None for one in every):
        doubts.append("None of these completions got a reward. Check that each function ends with `return`.")
    elif every[0]["rewards"] and all(
        len({one["reward"] for one in g["completions"]} - {None}) < 2 for g in groups
    ):
        doubts.append(
            "Each prompt's completions all got the same reward here. The model learns only from differences "
            "between them, so check the reward, or give partial credit."
        )
    return doubts


def evaluate_rollouts(
    result: Result, rows: list[Row], limit: int | None, store: ImageStore
) -> list[dict[str, Any]]:
    """Greedy answers; or samples if there is only a teacher, since a KL estimate needs those."""
    plan, teacher = result.plan, None
    if facts := plan.data.get("teacher"):
        weights = teacher_files(result.folder, facts)[0]
        teacher = Teacher(result.folder, result.recipe, facts, **placement(weights))
    rollouts = Rollouts(
        result.recipe, plan.data, tokenizer_of(result), plan.max_length, usable_cores(), teacher
    )
    seeded, prompts = [(row, (result.recipe.train.seed, 0, n)) for n, row in enumerate(rows)], {}

    def work(model: Any, name: str) -> list[dict[str, Any]]:
        done: list[dict[str, Any]] = []
        vision = vision_of(result, model, store.open, FeatureCache()) if images_of(rows) else None
        temperature = 0.0 if rollouts.has_rewards else rollouts.settings.temperature
        for start in range(0, len(rows), _PROMPTS_AT_ONCE):
            progress(f"Scoring the {name} model: {start} of {len(rows)} prompts.")
            groups = rollouts.sample(
                model, seeded[start : start + _PROMPTS_AT_ONCE], 1, temperature, limit=limit, vision=vision
            )
            rollouts.score(groups, result.step, plan.max_steps)
            for group in groups:
                (one,), (kept,) = group, (whole := shown(group, vision))["completions"]
                scores = {"reward": one.reward} if one.rewards else {}
                scores |= {
                    f"rewards/{key}": value for key, value in kept["rewards"].items() if len(one.rewards) > 1
                }
                scores |= {"teacher_kl": float(np.mean(one.teacher_kl))} if teacher else {}
                prompts[len(done)] = {key: value for key, value in whole.items() if key != "completions"}
                done.append(
                    {"answer": kept["completion"], "scores": scores | {"truncated": float(one.truncated)}}
                )
        return done

    with closing(rollouts):
        both = zip(*base_and_tuned(result, work), strict=True)
    return [{**prompts[n], "base": base, "tuned": tuned} for n, (base, tuned) in enumerate(both)]
