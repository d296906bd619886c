"""Merges a run and registers the result."""

from pathlib import Path
from typing import Any

from nbfinetune.plan.plan import Plan
from nbfinetune.runs.folder import RunFolder
from nbfinetune.tracking.registry import register_model
from nbfinetune.worker.called import progress
from nbfinetune.worker.export.merge import merge


def register(run: str, name: str) -> dict[str, Any]:
    folder = RunFolder(Path(run))

    def merged() -> Path:
        path = merge(run)
        progress(f"Logging {folder.name} to MLflow.")
        return path

    return register_model(folder, name, _mlflow_task(folder), merged)


def _mlflow_task(folder: RunFolder) -> str:
    if Plan.of(folder).task == "classify":
        return "text-classification"
    return "llm/v1/chat" if (folder.tokenizer / "chat_template.jinja").is_file() else "llm/v1/completions"
