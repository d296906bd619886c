"""python -m nbfinetune.launch.submit RUN_FOLDER ATTEMPT, holding the attempt's lock from its launcher.

Fetches the model and data on this machine, then hands the attempt to Slurm or to a container. Nothing
stays behind on a login node.
"""

import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from nbfinetune.launch import slurm
from nbfinetune.launch.script import launch_script
from nbfinetune.plan.hardware.placement import showing_only
from nbfinetune.recipe import Recipe
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import write_json, write_text
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.status import record_end
from nbfinetune.supervisor.processes import child_environment, module_command
from nbfinetune.supervisor.workers import Worker


def _fetch(recipe: Recipe, folder: RunFolder, attempt: Attempt) -> Failure | None:
    command = module_command("nbfinetune.process.fetch", folder.path, attempt.number)
    # Of compute.env, only what bears on the hub: a job's TMPDIR or library path may not exist here.
    hub = {name: value for name, value in recipe.compute.env.items() if name.startswith("HF_")}
    hub.pop("HF_HUB_OFFLINE", None)
    fetch = Worker("fetch", attempt, command, showing_only([], child_environment() | hub))
    while not (fetch.done or attempt.stop_request.exists()):
        time.sleep(0.1)
    failure = fetch.failure()
    fetch.kill()
    return failure


def submit(folder: RunFolder, attempt: Attempt) -> None:
    asked = folder.asked()
    failure = _fetch(asked, folder, attempt) if isinstance(asked, Recipe) else None
    if attempt.stop_request.exists():
        return record_end(attempt, "stopped")
    if failure:
        return record_end(attempt, "failed", failure)

    write_text(attempt.script, launch_script(asked, folder, attempt.number))
    if asked.compute.slurm is None:
        os.execvp("bash", ["bash", str(attempt.script)])
    write_json(attempt.job, asdict(slurm.submit(asked.compute, folder, attempt)))
    if attempt.stop_request.exists():  # whoever asked may have found no job to cancel
        slurm.cancel_unless_training(attempt)


if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    this = run.attempt(int(sys.argv[2]))
    try:
        submit(run, this)
    except Exception as error:
        record_end(this, "failed", Failure.of(error))
