"""python -m nbfinetune.launch.afterwards RUN_FOLDER: waits for a run, and does its `register_as`.

It is detached, so that the model is registered whether or not anyone is still watching.
"""

import os
import sys
import time
from pathlib import Path

from nbfinetune.errors import NbfinetuneError
from nbfinetune.launch.child import call
from nbfinetune.runs.events import EventLog, parse_lines
from nbfinetune.runs.files import hold_lock, is_locked
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.supervisor.processes import module_command, start_detached


def register_afterwards(folder: RunFolder) -> None:
    if not (folder.recipe_file.exists() and folder.recipe().register_as):
        return
    lock = hold_lock(folder.registering)  # after a resume, once the last attempt's waiter has ended
    try:
        command = module_command("nbfinetune.launch.afterwards", folder.path, len(folder.attempts()))
        start_detached(command, folder.tracking_log, keep=[lock])
    finally:
        os.close(lock)


def registration_problem(folder: RunFolder) -> str | None:
    """Waits until an ended run's `register_as` has been seen to."""
    while is_locked(folder.registering):
        time.sleep(0.1)
    said = [
        parse_lines(last.afterwards.read_bytes())
        for last in folder.attempts()[-1:]
        if last.afterwards.exists()
    ]
    return next((note["text"] for notes in said for note in notes if note["level"] == "warning"), None)


def _register(folder: RunFolder, attempt: int) -> None:
    name = folder.recipe().register_as
    while not (status := status_of(folder)).ended:
        later = folder.attempts()[attempt:]
        if not folder.info.exists() or (later and folder.attempt(attempt).exit.exists()):
            return  # it was removed; or resumed, which starts another of us
        time.sleep(0.5)
    if status.state != "finished":
        return
    log = EventLog(folder.attempts()[-1].afterwards)
    log.note(f"Merging, and registering as {name}.")
    try:
        version = call("nbfinetune.worker.export.register:register", run=folder.path, name=name)
        log.note(f"Registered as models:/{version['name']}/{version['version']}.")
    except NbfinetuneError as error:
        log.note(
            f"{folder.name} has finished, but is not registered: {error}\nrun.register() tries again.",
            "warning",
        )


if __name__ == "__main__":
    _register(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
