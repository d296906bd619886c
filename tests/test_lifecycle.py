"""Stopping, killing and resuming real runs."""

import shutil

import numpy as np
import pytest

from nbfinetune import InputError, RunError
from tests.cluster.slurm import ranks_of
from tests.faults.runs import all_gone, family
from tests.training import curve, start, wait_for_step, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]


@pytest.mark.own_imports  # it looks at the ranks' own processes
@pytest.mark.parametrize("engine", ["fast", pytest.param("trl", marks=pytest.mark.smoke)])
def test_a_run_that_is_stopped_killed_and_resumed_ends_on_the_same_bits(tmp_path, tiny_model, chats, engine):
    data = shutil.copy(chats, tmp_path / "chats.jsonl")
    settings = {"engine": engine, "compute__processes": 2, "data__eval": 3, "lora__lora_dropout": 0.1}
    settings |= {"train__max_steps": 200, "train__save_steps": 25}
    whole = start(tiny_model, data, **settings).wait()

    run = start(tiny_model, data, **settings)
    wait_for_step(run, 3)
    processes = family(run)
    run.stop()
    stopped_at = max(curve(run))
    assert run.status == "stopped"
    assert all_gone(processes)
    assert (run.folder / "checkpoints" / f"checkpoint-{stopped_at}" / "complete.json").exists()
    assert weights(run.output)

    data.write_text("edited since the run began")
    run.resume()
    with pytest.raises(InputError, match=r"is (queued|running)"):
        run.resume()
    wait_for_step(run, stopped_at + 8)
    processes = family(run)
    ranks_of(run.folder)[1].kill()
    with pytest.raises(RunError, match="Rank 1 was killed"):
        run.wait()
    assert all_gone(processes)

    run.resume().wait()
    assert (curve(run), curve(run, "eval_loss")) == (curve(whole), curve(whole, "eval_loss"))
    np.testing.assert_equal(weights(run.output), weights(whole.output))
