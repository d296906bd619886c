"""Starts an attempt on this machine."""

import os
import shutil
import time
import uuid

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware import Placement
from nbfinetune.runs.files import hold_lock, write_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.supervisor.processes import module_command, start_detached


def supervisor_command(folder: RunFolder, number: int) -> list[str]:
    return module_command("nbfinetune.supervisor", folder.path, number)


def start_attempt(folder: RunFolder, number: int, placement: Placement) -> None:
    """The attempt's folder appears with its lock already held, so it never looks dead while it starts."""
    attempt = folder.attempt(number)
    draft = Attempt(attempt.path.with_name(f".{uuid.uuid4().hex}"))
    draft.path.mkdir(parents=True)
    lock = hold_lock(draft.alive)
    try:
        device = "cuda" if placement.on_gpu else "cpu"
        write_json(draft.start, {"time": time.time(), "device": device, "world_size": placement.ranks})
        try:
            draft.path.rename(attempt.path)
        except OSError:
            shutil.rmtree(draft.path)
            raise InputError(f"The run {folder.name} has just been resumed from elsewhere.") from None
        start_detached(supervisor_command(folder, number), attempt.log("supervisor"), keep=[lock])
    finally:
        os.close(lock)
