"""The two-rank run that every fault is done to, and what must hold afterwards."""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from nbfinetune.recipe.load import dump_yaml
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.runs.files import write_json
from nbfinetune.runs.folder import RunFolder
from tests.cluster.slurm import at_work, processes_of
from tests.training import curve, own_imports, recipe, start, wait_until, weights

STEPS = 20
SETTINGS = {
    "compute__processes": 2,
    "train__max_steps": STEPS,
    "train__save_steps": 5,
    "train__save_total_limit": 1,
    "data__eval": 2,
}


class Faults:
    def __init__(self, folder, model, data, uninterrupted):
        self.plan, self.model, self.data = folder / "fault.json", model, data
        self.losses, self.weights = uninterrupted
        self.environment = {
            "FAULT": str(self.plan),
            "RANK_HOOK": str(Path(__file__).with_name("injected.py")),
        }

    def arm(self, do, rank=1, **when):
        self.plan.with_name("struck").unlink(missing_ok=True)
        write_json(self.plan, {"do": do, "rank": rank, **({} if "opening" in when else {"step": 8}), **when})

    def start(self, name=None, **settings):
        return start(self.model, self.data, name, **SETTINGS | settings)

    def until_struck(self, run):
        wait_until(lambda: self.plan.with_name("struck").exists() or run.status not in ("queued", "running"))
        assert self.plan.with_name("struck").exists(), run.error
        return run

    def paused(self, **settings):
        """A run that waits in step 8, with a checkpoint of step 5."""
        self.arm("wait_with_a_child")
        run = self.until_struck(self.start(**settings))
        wait_until(lambda: "sleep" in programs_of(run))
        return run

    def lift(self):
        self.plan.unlink(missing_ok=True)

    def check_ends_well(self, run):
        self.lift()
        if run.status in ("failed", "stopped"):
            run.resume()
        assert curve(run.wait()) == self.losses
        np.testing.assert_equal(weights(run.output), self.weights)


def as_yaml(faults):
    return dump_yaml(
        recipe(faults.model, faults.data, **SETTINGS).model_dump(mode="json", exclude_unset=True)
    )


def resume_with_no_torch(run):
    """Stops a run that is paused, and gives it two ranks that wait for a child each."""
    run.stop(force=True)
    with own_imports(), mock.patch.dict(os.environ, RANK_HOOK=str(Path(__file__).with_name("no_torch.py"))):
        run.resume()
    wait_until(lambda: programs_of(run).count("sleep") == 2 or run.error)
    assert not run.error
    return run


def programs_of(run):
    found = []
    for process in family(run):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(process.name())
    return found


def supervisor_of(run):
    return processes_of(run.folder, "nbfinetune.supervisor")[0]


def family(run, module="nbfinetune."):
    """Every process of the run, and all that they have started."""
    found = set(processes_of(run.folder, module))
    found |= set(map(at_work, found))
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found |= set(process.children(recursive=True))
    return found


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def all_gone(processes, seconds=15):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(is_gone, processes)), seconds)


def saved_steps(run):
    return [checkpoint.step for checkpoint in whole_checkpoints(RunFolder(run.folder))]


def in_mlflow(run, key="loss"):
    """As a list of points, so that one that is there twice shows."""
    from mlflow import MlflowClient

    tracked = json.loads((run.folder / "mlflow.json").read_text())
    client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or tracked["tracking_uri"])
    return sorted((point.step, point.value) for point in client.get_metric_history(tracked["run_id"], key))
