"""python -m nbfinetune.api.registrar RUN_FOLDER ATTEMPT: waits for a run, and does its `register_as`."""

import sys
import time
from pathlib import Path

from nbfinetune.api.run import Run
from nbfinetune.errors import NbfinetuneError
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of


def register_when_finished(folder: RunFolder, attempt: int) -> None:
    name = folder.recipe().register_as
    while not (status := status_of(folder)).ended:
        if len(folder.attempts()) > attempt and folder.attempt(attempt).exit.exists():
            return  # it has been resumed, which starts another of us
        time.sleep(0.5)
    if status.state != "finished" or not name:
        return
    log = EventLog(folder.attempts()[-1].registration)
    log.note(f"Merging, and registering as {name}.")
    try:
        log.note(f"Registered as {Run(folder.path).register(name).uri}.")
    except NbfinetuneError as error:
        log.note(
            f"{folder.name} has finished, but is not registered: {error}\nrun.register() tries again.",
            "error",
        )


if __name__ == "__main__":
    register_when_finished(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
