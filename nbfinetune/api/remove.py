"""Removes runs' folders."""

import time
from collections.abc import Sequence

from nbfinetune.errors import InputError
from nbfinetune.runs.files import is_locked
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of


def remove(folders: Sequence[RunFolder]) -> None:
    """All of them, or none if one has not ended."""
    for folder in folders:
        if not status_of(folder).ended:
            raise InputError(f"The run {folder.name} has not ended. First: nbfinetune stop {folder.name}")
    patience = time.monotonic() + 30
    for folder in folders:
        while is_locked(folder.tracking_lock) and time.monotonic() < patience:
            time.sleep(0.1)  # MLflow is getting the last of its metrics
        folder.remove()
