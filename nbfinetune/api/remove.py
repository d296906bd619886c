"""Removes runs' folders, and their copies on ssh hosts."""

import time
from collections.abc import Sequence

from nbfinetune.launch.ssh.client import remove_on_hosts
from nbfinetune.runs.files import is_locked
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.removal import check_removable


def remove(folders: Sequence[RunFolder]) -> list[str]:
    """All of them, or none if one has not ended or is needed. Returns what was removed, a line each."""
    check_removable(folders)
    said = remove_on_hosts(folders)  # first: only the folder here says where the copy is
    patience = time.monotonic() + 30
    for folder in folders:
        while is_locked(folder.tracking_lock) and time.monotonic() < patience:
            time.sleep(0.1)  # MLflow is getting the last of its metrics
        folder.remove()
        said.append(f"Removed {folder.path}")
    return said
