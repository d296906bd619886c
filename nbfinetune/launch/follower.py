"""Starts the process that copies a run's events to MLflow, and waits for it to catch up."""

import importlib.util
import os
import time

from nbfinetune.runs.files import is_locked, read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.supervisor.processes import module_command, start_detached

_PATIENCE_SECONDS = 90


def _wanted() -> bool:
    return os.environ.get("NBFINETUNE_TRACKING") != "off" and importlib.util.find_spec("mlflow") is not None


def start_follower(folder: RunFolder) -> None:
    if _wanted():
        start_detached(module_command("nbfinetune.tracking", folder.path), folder.tracking_log)


def catch_up(folder: RunFolder) -> str | None:
    """Waits until MLflow has all of an ended run. If it cannot be had, returns why."""
    began, restarted = time.time(), False
    # A folder from elsewhere names a server that must not be sent this user's credentials.
    while _wanted() and folder.is_at_home() and os.access(folder.path, os.W_OK):
        state = read_json(folder.tracking) or {}
        if state.get("attempts_logged") == len(folder.attempts()):
            break
        if state.get("error") and state["error_time"] > began:
            return state["error"]
        if time.time() > began + _PATIENCE_SECONDS:
            return "it is slow to answer"
        # A follower that was only just started has no lock yet; a second one would find nothing to do.
        if not (restarted or is_locked(folder.tracking_lock)):
            start_follower(folder)
            restarted = True
        time.sleep(0.1)
    return None
