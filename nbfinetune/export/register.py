"""Makes an MLflow model of a run's result, and registers it."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nbfinetune import pictures, processor
from nbfinetune.data.store.cache import hash_files
from nbfinetune.export.merge import check_adapter_stands_alone, link_adapter, merged_folder
from nbfinetune.model import served
from nbfinetune.model.result import Result
from nbfinetune.progress import progress
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.files import link_or_copy, write_json
from nbfinetune.tracking.package import Package
from nbfinetune.tracking.registry import register_model

_SERVED = Path(served.__file__)
_INLINED = {module.__name__: Path(str(module.__file__)) for module in (pictures, processor)}


def register(
    run: str, checkpoint: int | str | None, dtype: str | None, adapter: bool, **request: Any
) -> dict[str, Any]:
    result = Result.open(run, checkpoint)
    if adapter:
        check_adapter_stands_alone(result)
        if not result.plan.model_commit:
            progress(f"The adapter will load only where its base model is at {result.plan.model_name}.")
    return register_model(result.folder, package_of(result, dtype, adapter), progress, **request)


def package_of(result: Result, dtype: str | None = None, adapter: bool = False) -> Package:
    plan = result.plan

    def write_files(path: Path) -> None:
        if adapter:
            link_adapter(result, path / "model")
        else:
            shutil.copytree(merged_folder(result, dtype), path / "model", copy_function=link_or_copy)
        facts = {
            "name": result.folder.name,
            "stops": result.stops,
            "labels": plan.data["label_names"],
            "sees": bool(plan.data.get("images")),
            "max_length": plan.max_length,
            "trust_remote_code": result.recipe.trust_remote_code,
            "base": {"name": plan.model_name, "revision": plan.model_commit} if adapter else None,
        }
        write_json(path / "served.json", facts)

    libraries = ["mlflow", "torch", "transformers", "tokenizers", "accelerate", "pillow", *["peft"] * adapter]
    generation = "llm/v1/chat" if result.chats else "llm/v1/completions"
    return Package(
        identity=f"{result.digest}-{'adapter' if adapter else dtype or 'merged'}",
        task="text-classification" if TASKS[plan.task].classifies else generation,
        step=result.step,
        adapter=adapter,
        # Without the build's tag (+cpu): no index has a release by that name.
        requirements=[f"{name}=={version(name).partition('+')[0]}" for name in libraries],
        sees=bool(plan.data.get("images")),
        loader=re.sub(
            r"from (nbfinetune\.\w+) import .*",
            lambda found: _INLINED[found[1]].read_text("utf-8"),
            _SERVED.read_text("utf-8"),
        ),
        # Two models in one process may come from two releases, and must not share a module.
        loader_name=f"tuned_model_{hash_files([_SERVED, *_INLINED.values()])[:8]}",
        write_files=write_files,
    )
