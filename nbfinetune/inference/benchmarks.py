"""Scores the base model and the merged one with lm-evaluation-harness, which loads each folder itself."""

import gc
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from nbfinetune.errors import InputError
from nbfinetune.export.merge import merged_folder
from nbfinetune.model.result import Result
from nbfinetune.progress import progress


def benchmarks(
    run: str, checkpoint: int | str | None, tasks: list[str], options: dict[str, Any]
) -> dict[str, dict[str, list[float]]]:
    """By `TASK/METRIC`: the value and standard error of `base` and of `tuned`."""
    result, include = Result.open(run, checkpoint), options.pop("include_path", None)
    manager = TaskManager(
        include_path=include, include_defaults=not all(Path(task).is_file() for task in tasks)
    )
    if unknown := [task for task in tasks if task not in manager.all_tasks and not Path(task).is_file()]:
        raise InputError(
            f"benchmarks: the harness has no task {unknown[0]!r}. `lm_eval ls tasks` lists them."
        )
    weights, adapter = result.start()
    # With a chat template, both models get the one that was trained.
    tokenizer = {"tokenizer": str(result.files)} if options.get("apply_chat_template") else {}
    models = {
        "base": {"pretrained": str(weights), **({"peft": str(adapter)} if adapter else {}), **tokenizer},
        "tuned": {"pretrained": str(merged_folder(result))},
    }
    found: dict[str, dict[str, list[float]]] = {}
    for name, arguments in models.items():
        progress(f"Running {', '.join(tasks)} on the {name} model.")
        settings = {"device": "cuda" if torch.cuda.is_available() else "cpu", "log_samples": False} | options
        arguments["trust_remote_code"] = result.recipe.trust_remote_code  # type: ignore[assignment]
        scores = simple_evaluate("hf", arguments, tasks, task_manager=manager, **settings)["results"]
        for task, own in scores.items():
            for key, value in own.items():
                metric, _, extraction = key.partition(",")
                if extraction and not metric.endswith("_stderr") and isinstance(value, int | float):
                    error = own.get(f"{metric}_stderr,{extraction}")
                    title = f"{task}/{metric}" + ("" if extraction == "none" else f"/{extraction}")
                    found.setdefault(title, {})[name] = [
                        float(value),
                        error if isinstance(error, float) else torch.nan,
                    ]
        gc.collect()
    return found
