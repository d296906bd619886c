"""Stopping, killing and resuming real runs."""

import shutil

import numpy as np
import pytest

from nbfinetune import InputError, RunError
from tests.cluster.slurm import ranks_of
from tests.faults.runs import all_gone, family
from tests.training import curve, own_imports, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["fast", pytest.param("trl", marks=pytest.mark.smoke)])
def test_a_run_that_is_stopped_killed_and_resumed_ends_on_the_same_bits(tmp_path, faults, engine):
    faults.data = shutil.copy(faults.data, tmp_path / "chats.jsonl")
    settings = {"engine": engine, "data__eval": 3, "lora__lora_dropout": 0.1}
    whole = faults.start(**settings).wait()

    faults.arm("wait", step=3)
    run = faults.until_struck(faults.start(**settings))
    processes = family(run)
    run.stop(wait=False)
    faults.lift()
    run.stop()
    stopped_at = max(curve(run))
    assert run.status == "stopped"
    assert all_gone(processes)
    assert (run.folder / "checkpoints" / f"checkpoint-{stopped_at}" / "complete.json").exists()
    assert weights(run.output)

    faults.data.write_text("edited since the run began")
    faults.arm("wait", step=9)
    run.resume()
    with pytest.raises(InputError, match=r"is (queued|running)"):
        run.resume()
    processes = family(faults.until_struck(run))
    ranks_of(run.folder)[1].kill()
    with pytest.raises(RunError, match="Rank 1 was killed"):
        run.wait()
    assert all_gone(processes)

    faults.lift()
    with own_imports():
        run.resume().wait()
    assert (curve(run), curve(run, "eval_loss")) == (curve(whole), curve(whole, "eval_loss"))
    np.testing.assert_equal(weights(run.output), weights(whole.output))
