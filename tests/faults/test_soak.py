"""Kills at random moments. SOAK_KILLS and SOAK_SEED choose how many, and which."""

import os
import random
import time

import numpy as np
import pytest

from nbfinetune.runs.events import read_events
from nbfinetune.runs.folder import RunFolder
from tests.cluster.slurm import processes_of
from tests.faults.runs import SETTINGS, all_gone, family, in_mlflow, kill
from tests.training import curve, start, wait_until, weights

KILLS, SEED = int(os.environ.get("SOAK_KILLS", 5)), int(os.environ.get("SOAK_SEED", 0))
# A long soak starts each worker anew, so that a kill can come during its imports too.
FORKED = "SOAK_KILLS" not in os.environ
# So that much of the time goes to checkpoints and evaluations.
BUSY = SETTINGS | {"train__max_steps": 60, "train__save_steps": 2, "train__eval_steps": 3}


def has_begun(run):
    folder = RunFolder(run.folder)
    events, attempt = read_events(folder, {})[0], len(folder.attempts())
    return any((event["kind"], event["attempt"]) == ("start", attempt) for event in events)


def strike(run, draw):
    """Returns whether there was anything left to kill."""
    if draw.random() < 0.25:
        time.sleep(draw.uniform(0, 1.5 if FORKED else 10))  # while it starts
    else:
        wait_until(lambda: has_begun(run) or run.status == "failed")
        time.sleep(draw.uniform(0, 1.5))
    assert run.status != "failed", run.error
    everything = family(run)
    workers = processes_of(run.folder, "nbfinetune.process")
    one = sorted(workers, key=lambda worker: worker.pid)[draw.randrange(2) :][:1]
    victims = draw.choice([one, one, processes_of(run.folder, "nbfinetune.supervisor"), everything])
    follower = family(run, "nbfinetune.tracking")
    kill(victims or everything)
    assert all_gone(everything - follower)
    return wait_until(lambda: run.status in ("failed", "finished") and run.status) == "failed"


@pytest.mark.slow
@pytest.mark.timeout(600 + 60 * KILLS)
def test_a_run_that_is_killed_again_and_again_ends_as_if_it_never_was(monkeypatch, tiny_model, chats):
    if not FORKED:
        monkeypatch.delenv("PRELOADED_SERVER")
    whole, draw, kills = start(tiny_model, chats, **BUSY).wait(), random.Random(SEED), 0
    while kills < KILLS:
        run = start(tiny_model, chats, **BUSY)
        while kills < KILLS and strike(run, draw):
            kills += 1
            run.resume()
        run.wait()
        np.testing.assert_equal(weights(run.output), weights(whole.output))
        for key in ("loss", "eval_loss"):
            assert curve(run, key) == curve(whole, key)
            assert in_mlflow(run, key) == sorted(curve(whole, key).items())
