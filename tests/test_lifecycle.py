"""Stopping, killing and resuming real runs."""

import json
import os
import shutil
import signal

import numpy as np
import psutil
import pytest

from nbfinetune import InputError, RunError
from tests.training import curve, start, wait_for_step, wait_until, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
ENDLESS = {"train__max_steps": 10**6, "compute__processes": 2}


def processes_of(run):
    """The latest attempt's supervisor, and its ranks in order."""
    claim = max(run.folder.glob("attempts/*/claim.json"))
    supervisor = psutil.Process(json.loads(claim.read_text())["pid"])
    return supervisor, sorted(supervisor.children(), key=lambda rank: rank.environ().get("RANK"))


def all_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(is_gone, processes)), 60)


@pytest.mark.parametrize("engine", ["fast", pytest.param("trl", marks=pytest.mark.smoke)])
def test_a_run_that_is_stopped_killed_and_resumed_ends_on_the_same_bits(tmp_path, tiny_model, chats, engine):
    data = shutil.copy(chats, tmp_path / "chats.jsonl")
    settings = {"engine": engine, "compute__processes": 2, "data__eval": 3, "lora__lora_dropout": 0.1}
    settings |= {"train__max_steps": 200, "train__save_steps": 25}
    whole = start(tiny_model, data, **settings).wait()

    run = start(tiny_model, data, **settings)
    wait_for_step(run, 3)
    supervisor, ranks = processes_of(run)
    run.stop()
    stopped_at = max(curve(run))
    assert run.status == "stopped"
    assert all_gone([supervisor, *ranks])
    assert (run.folder / "checkpoints" / f"checkpoint-{stopped_at}" / "complete.json").exists()
    assert weights(run.output)

    data.write_text("edited since the run began")
    run.resume()
    with pytest.raises(InputError, match=r"is (queued|running)"):
        run.resume()
    wait_for_step(run, stopped_at + 8)
    supervisor, ranks = processes_of(run)
    ranks[1].kill()
    with pytest.raises(RunError, match="Rank 1 was killed"):
        run.wait()
    assert all_gone([supervisor, *ranks])

    run.resume().wait()
    assert (curve(run), curve(run, "eval_loss")) == (curve(whole), curve(whole, "eval_loss"))
    np.testing.assert_equal(weights(run.output), weights(whole.output))


def test_ranks_listen_on_loopback_only_and_die_with_their_supervisor(tiny_model, chats):
    run = start(tiny_model, chats, **ENDLESS)
    wait_for_step(run, 1)
    supervisor, ranks = processes_of(run)
    listening = [
        link.laddr.ip for rank in ranks for link in rank.net_connections() if link.status == "LISTEN"
    ]
    assert set(listening) == {"127.0.0.1"}
    assert not any("libtorch" in mapped.path for mapped in supervisor.memory_maps())
    assert os.getsid(supervisor.pid) != os.getsid(0)
    ranks[0].send_signal(signal.SIGSTOP)  # even one that is stuck
    supervisor.kill()
    assert all_gone([supervisor, *ranks])
    assert run.status == "failed"


def test_a_failure_shows_the_failing_ranks_own_error(tmp_path, tiny_model, chats):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "faulty.py").write_text(
        "import os\n"
        "from transformers import LlamaForCausalLM\n"
        "class Faulty(LlamaForCausalLM):\n"
        "    def train(self, mode=True):\n"
        "        if os.environ['RANK'] == '1':\n"
        "            raise ArithmeticError('rank one is unwell')\n"
        "        return super().train(mode)\n"
    )
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "faulty.Faulty"}})
    )
    run = start(model, chats, trust_remote_code=True, **ENDLESS)
    with pytest.raises(RunError, match=r"(?s)Rank 1 failed: ArithmeticError: rank one is unwell.*faulty\.py"):
        run.wait()
    assert run.error == "Rank 1 failed: ArithmeticError: rank one is unwell"


def test_a_run_stopped_before_it_trains_has_no_result(tiny_model, chats):
    run = start(tiny_model, chats)
    run.stop()
    assert (run.status, run.output, len(run.metrics)) == ("stopped", None, 0)
    with pytest.raises(InputError, match="Resume it first"):
        run.merge()
