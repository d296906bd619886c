"""Logs a merged model into its training's MLflow run, and registers a version."""

import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from nbfinetune.errors import InputError, RunError
from nbfinetune.runs.files import hold_lock
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.secrets import redact
from nbfinetune.tracking.follow import Follower
from nbfinetune.tracking.store import Tracking


def check_model_name(name: str) -> None:
    if not name.strip() or name != name.strip() or any(character in name for character in "/:@\n"):
        raise InputError(
            f"{name!r} cannot be a registered model's name. Leave out `/`, `:`, `@` and spaces at its ends."
        )


def _requirements() -> list[str]:
    # Without the build's tag (+cpu): no index has a release by that name.
    return [f"{name}=={version(name).partition('+')[0]}" for name in ("transformers", "torch", "accelerate")]


def register_model(folder: RunFolder, name: str, task: str, merged: Callable[[], Path]) -> dict[str, Any]:
    """`merged` is only called once MLflow has answered."""
    check_model_name(name)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    hold_lock(folder.tracking_lock)
    tracking = Tracking(folder)
    try:
        Follower(tracking).send()
        client, run_id = tracking.connect()
        path = merged()
        mlflow.set_tracking_uri(tracking.uri)
        mlflow.set_registry_uri(os.environ.get("MLFLOW_REGISTRY_URI") or tracking.uri)
        # MLflow renders the chat template to text, which the pipeline would give a second BOS.
        config = {"add_special_tokens": False} if task == "llm/v1/chat" else None
        before = client.get_run(run_id).info
        mlflow.start_run(run_id, before.experiment_id)
        try:
            logged = mlflow.transformers.log_model(
                str(path), name="model", task=task, pip_requirements=_requirements(), model_config=config
            )
        finally:
            mlflow.end_run()
            client.set_terminated(run_id, before.status, before.end_time)
        registered = mlflow.register_model(logged.model_uri, name)
    except MlflowException as error:
        raise RunError(f"MLflow at {redact(tracking.uri)} did not take the model: {error.message}") from None
    return {"name": name, "version": int(registered.version), "tracking_uri": redact(tracking.uri)}
