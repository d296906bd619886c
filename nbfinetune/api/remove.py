"""Removes runs' folders, and their copies on ssh hosts."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from nbfinetune.launch.ssh.client import remove_on_hosts
from nbfinetune.runs.files import is_locked
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.removal import being_removed, check_removable

_PATIENCE_SECONDS = 30


def remove(folders: Sequence[RunFolder], report: Callable[[str], None] = lambda _: None) -> list[str]:
    """All of them, or none if one has not ended or is needed. Returns what was removed, a line each."""
    with ExitStack() as held:
        for folder in folders:
            held.enter_context(being_removed(folder))
        check_removable(folders)
        said = remove_on_hosts(folders)  # first: only the folder here says where the copy is
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for folder in folders:
            if is_locked(folder.tracking_lock):
                report(f"Waiting for MLflow to get the last metrics of {folder.name}.")
            while is_locked(folder.tracking_lock) and time.monotonic() < deadline:
                time.sleep(0.1)
            folder.info.unlink(missing_ok=True)
    # Only now: NFS cannot remove a folder in which a file is open.
    for folder in folders:
        folder.remove()
        said.append(f"Removed {folder.path}")
    return said
