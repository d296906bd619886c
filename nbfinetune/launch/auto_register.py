"""Starts the process that does a run's `register_as`, whether or not anyone is still watching by then."""

import os
import time

from nbfinetune.runs.events import Event, parse_lines
from nbfinetune.runs.files import hold_lock, is_locked
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.supervisor.processes import module_command, start_detached

_PATIENCE_SECONDS = 3


def start_registrar(folder: RunFolder) -> None:
    if not (folder.recipe_file.exists() and folder.recipe().register_as):
        return
    # After a resume the last attempt's registrar is about to end. If it does not, it has taken this one on.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            lock = hold_lock(folder.registering, wait=False)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                return
            time.sleep(0.1)
    try:
        command = module_command("nbfinetune.api.registrar", folder.path, len(folder.attempts()))
        start_detached(command, folder.tracking_log, keep=[lock])
    finally:
        os.close(lock)


def registration_problem(folder: RunFolder) -> str | None:
    """Waits until an ended run's `register_as` has been seen to."""
    if not folder.registering.exists() or status_of(folder).state != "finished":
        return None
    for first_time in (True, False):
        while is_locked(folder.registering):
            time.sleep(0.1)
        if (folder.exports / "registered.json").exists():
            return None
        if errors := [note["text"] for note in _notes(folder) if note["level"] != "info"]:
            return errors[-1]
        if first_time and folder.is_at_home():  # the registrar was killed, or the machine went down
            start_registrar(folder)
    return f"{folder.name} has finished, but is not registered. run.register() does that."


def _notes(folder: RunFolder) -> list[Event]:
    path = folder.attempts()[-1].registration
    return parse_lines(path.read_bytes()) if path.exists() else []
