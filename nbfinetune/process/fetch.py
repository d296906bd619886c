"""Before a job is submitted: gets the model and tokenises the data, since compute nodes are often offline.

The Plan is left to the first node, which sees the GPUs.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from nbfinetune.plan.hardware.placement import expected_placement
from nbfinetune.plan.hub import fetch_weights
from nbfinetune.prepare.run import fetch_teacher, model_and_data, plan_for, prepare_run
from nbfinetune.process.lifeline import run_worker
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import write_json
from nbfinetune.runs.folder import Attempt, RunFolder


def fetch_run(folder: RunFolder, attempt: Attempt) -> None:
    if folder.plan_file.exists():
        return prepare_run(folder, attempt)
    log, recipe = EventLog(attempt.preparation), folder.recipe()
    model, data = model_and_data(folder, recipe, log)
    # For its checks alone: a mistake should not have to wait in the queue to be found.
    plan_for(folder, recipe, model, data, expected_placement(recipe.compute))
    if model.base == model.pretrained:
        if model.commit:
            log.phase("downloading")
        fetch_weights(model.name, model.commit, model.pretrained)
    fetch_teacher(folder, data)
    files = {key: value and str(value) for key, value in asdict(model).items()}
    write_json(folder.fetched, {"model": files, "data": data})


if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    this = run.attempt(int(sys.argv[2]))
    run_worker(lambda _: fetch_run(run, this), this.error("fetch"))
