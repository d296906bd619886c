"""Runs the base and the tuned model over held-out rows. The kernel turns what they did into scores."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nbfinetune.data.formats.labels import RATINGS
from nbfinetune.data.store.cache import hash_files
from nbfinetune.data.store.images import ImageStore
from nbfinetune.data.store.rows import images_of, open_rows
from nbfinetune.errors import InputError
from nbfinetune.inference.general import on_general_prompts
from nbfinetune.model.prompts import last_answer
from nbfinetune.model.result import Result
from nbfinetune.pictures import thumbnail
from nbfinetune.plan.decide import longest_row_allowed
from nbfinetune.plan.hub import fetch_model
from nbfinetune.progress import Occasional, progress
from nbfinetune.recipe.load import load_recipe
from nbfinetune.recipe.tasks import TASKS, objective_name
from nbfinetune.runs.files import read_json, write_json

_USUAL_ANSWER = 256  # tokens


def evaluate(
    run: str,
    checkpoint: int | str | None,
    data: dict[str, Any] | None,
    limit: int | None,
    max_new_tokens: int | None,
    drift: bool,
) -> dict[str, Any]:
    """`rows` have `prompt` and `expected`, where there are such, and what `base` and `tuned` did."""
    result = Result.open(run, checkpoint)
    found = _on_held_out(result, data, limit, max_new_tokens) if data or result.plan.data["eval_rows"] else {}
    return found | ({"general": on_general_prompts(result)} if drift else {})


def _on_held_out(
    result: Result, data: dict[str, Any] | None, limit: int | None, max_new_tokens: int | None
) -> dict[str, Any]:
    with _held_out(result, data) as (file, label_names):
        stored = open_rows(file, result.plan.task)
        # A sample, since files are often sorted.
        chosen = np.sort(np.random.RandomState(0).permutation(len(stored))[:limit])
        rows = [_relabelled(stored[int(index)], label_names, result) for index in chosen]
        # Kept, so that trying another metric, or mending one, does not generate again.
        key = f"{result.digest[:16]}-{hash_files([file])[:16]}-{len(rows)}-{max_new_tokens}"
        if (done := read_json(kept := result.folder.exports / f"answers-{key}.json")) is None:
            if TASKS[result.plan.task].on_policy:
                from nbfinetune.inference.by_reward import evaluate_rollouts

                done = evaluate_rollouts(result, rows, max_new_tokens, ImageStore(file.parent))
            else:
                done = _work_through(result, rows, max_new_tokens or _USUAL_ANSWER, ImageStore(file.parent))
            write_json(kept, done)
    objective = objective_name(result.plan.task, result.recipe.train)
    return {"task": result.plan.task, "objective": objective, "rows": done, "available": len(stored)}


@contextlib.contextmanager
def _held_out(result: Result, data: dict[str, Any] | None) -> Iterator[tuple[Path, list[str]]]:
    plan = result.plan
    if data is None:
        yield result.folder.data / "eval.arrow", plan.data["label_names"]
        return
    from nbfinetune.data.prepare import prepared_folder

    # The run's own tokenizer has the template as trained.
    keys: dict[str, Any] = {"model": str(result.files), "data": data | {"eval": None}, "task": plan.task}
    keys["train"] = {"max_length": result.recipe.train.max_length}
    keys |= result.recipe.model_dump(include={"reward", "tools", "environment_factory", "teacher"})
    if result.recipe.chat_template:  # one that the user chose is not held to the rules for a model's own
        keys["chat_template"] = str(result.files / "chat_template.jinja")
    recipe = load_recipe(keys | {"trust_remote_code": result.recipe.trust_remote_code})
    model = fetch_model(recipe.model)
    limit = longest_row_allowed(recipe, model.config())
    with prepared_folder(recipe, model.tokenizer, limit, for_training=False) as (folder, prepared):
        for note in [*prepared.notes, *prepared.warnings]:
            progress(note)
        yield folder / "train.arrow", prepared.label_names


def _relabelled(row: dict[str, Any], names: list[str], result: Result) -> dict[str, Any]:
    """Leaves a `label` only in a classifier's row, as the number that the model has for it."""
    if "label" not in row:
        return row
    if TASKS[result.plan.task].rated:
        return {key: row[key] for key in row.keys() - {"label"}} | {"desirable": bool(row["label"])}
    known = result.plan.data["label_names"]
    if (name := names[row["label"]]) not in known:
        raise InputError(f"The data has the label {name!r}, and the model knows {', '.join(known[:20])}.")
    return row | {"label": known.index(name)}


def _work_through(
    result: Result, rows: list[dict[str, Any]], limit: int, store: ImageStore
) -> list[dict[str, Any]]:
    from nbfinetune.inference.generator import greedy
    from nbfinetune.model.scoring import base_and_tuned, feature_caches, predictions, tokenizer_of, vision_of

    tokenizer, labels = tokenizer_of(result), result.plan.data["label_names"]
    sides = [row.get("chosen", row) for row in rows]
    answered = {n: parts for n, row in enumerate(sides) if not labels and (parts := last_answer(row))}
    # An undesirable answer is not one to expect.
    asked = {n: parts for n, parts in answered.items() if rows[n].get("desirable", True)}
    report, caches = Occasional(), feature_caches(result)

    def text(ids: list[int]) -> str:
        end = next((n for n, token in enumerate(ids) if token in result.stops), None)
        return tokenizer.decode(ids[:end], skip_special_tokens=True)

    def work(model: Any, name: str) -> list[dict[str, Any]]:
        done: list[dict[str, Any]] = []
        vision = vision_of(result, model, store.open, caches[name]) if images_of(rows) else None
        for number, (row, side) in enumerate(zip(rows, sides, strict=True)):
            report(f"Scoring the {name} model: {number} of {len(rows)} rows.")
            losses, guesses = predictions(model, side, vision)
            done.append({"loss": float(losses.sum()), "terms": len(losses)})
            if labels:
                done[-1]["answer"] = labels[guesses[0]]
            if "rejected" in row:
                rejected = predictions(model, row["rejected"], vision)[0]
                done[-1]["lead"] = float(rejected.sum() - losses.sum())
                done[-1]["lead_per_token"] = float(rejected.mean() - losses.mean())
        answers = greedy(
            model,
            [prompt for prompt, _ in asked.values()],
            result.stops,
            limit,
            lambda count: report(f"The {name} model has answered {count} of {len(asked)} prompts."),
            vision,
            [sides[number].get("images", []) for number in asked],
        )
        for number, answer in zip(asked, answers, strict=True):
            done[number]["answer"] = text(answer)
        return done

    found = [
        {"base": base, "tuned": tuned} for base, tuned in zip(*base_and_tuned(result, work), strict=True)
    ]
    for number, (prompt, answer) in answered.items():
        kind = "expected" if number in asked else "undesirable"
        found[number] |= {"prompt": tokenizer.decode(prompt, True).strip(), kind: text(answer)}
    for one, row, side in zip(found, rows, sides, strict=True):
        one |= (
            {"images": [thumbnail(store.open(name)) for name in side["images"]]} if "images" in side else {}
        )
        one |= {"label": RATINGS[row["desirable"]]} if "desirable" in row else {}
    for number, row in enumerate(rows if labels else []):
        prompt = tokenizer.decode(row["input_ids"].tolist(), True)
        found[number] |= {"prompt": prompt, "expected": labels[row["label"]]}
    return found


def record(
    run: str,
    checkpoint: int | str | None,
    report: dict[str, Any],
    examples: list[dict[str, Any]],
    track: bool,
) -> None:
    """Keeps the scores for the model card, and logs them."""
    result = Result.open(run, checkpoint)
    write_json(result.folder.exports / f"scores-{result.digest}.json", report)
    if track:
        from nbfinetune.tracking.scores import log_scores

        if problem := log_scores(result.folder, result.step, report, examples):
            progress(f"MLflow does not have these scores: {problem}. Evaluate again to send them.")
