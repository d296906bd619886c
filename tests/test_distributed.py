"""The user's own code on every rank."""

import json
import os
import threading

import numpy as np
import pytest

import nbfinetune
from nbfinetune import InputError, RunError
from nbfinetune.api.distributed import start_function
from nbfinetune.recipe import Compute
from nbfinetune.recipe.pickles import pack, unpack
from tests.cells import TRAINER
from tests.training import cli, curve, notes, wait_for_step

TOKEN = "hf_" + "planted" * 5


def in_background(function, *arguments):
    return start_function(function, arguments, {}, Compute(processes=2), None)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"gpu": 2}, "Did you mean gpus"),
        ({"strategy": "fsdp"}, "your own code decides"),
        ({"stage": "model"}, "loads its own model"),
    ],
)
def test_wrong_settings_are_refused_at_the_decorator(settings, said):
    with pytest.raises(InputError, match=said):
        nbfinetune.distributed(**settings)


def test_a_value_that_cannot_travel_is_named_and_leaves_no_run(home):
    lock = threading.Lock()
    with pytest.raises(InputError, match="because of lock"):
        nbfinetune.distributed(lambda: lock).distributed()
    assert not home.exists()


def test_called_plainly_the_function_is_one_rank_here():
    @nbfinetune.distributed(gpus=4)
    def work(x):
        nbfinetune.log(1, loss=np.float32(x))
        return nbfinetune.rank(), nbfinetune.local_rank(), nbfinetune.world_size()

    assert (work(3), work.__name__, work.run) == ((0, 0, 1), "work", None)


@pytest.mark.parametrize(
    ("step", "metrics"), [(1.5, {}), (-1, {}), (1, {"time": 1}), (1, {"a": "1"}), (1, {"a": np.ones(2)})]
)
def test_log_refuses_what_cannot_be_charted(step, metrics):
    with pytest.raises(InputError, match=r"nbfinetune\.log"):
        nbfinetune.log(step, **metrics)


def test_a_pickle_names_secrets_and_never_holds_them(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HF_TOKEN": TOKEN, "MLFLOW_TRACKING_URI": "http://me:pass-word@h"})
    typed = "hf_" + "typed" * 7
    value = {"header": f"Bearer {TOKEN}".encode(), "password": "pass-word", "typed": typed}
    packed = pack(value)
    assert not any(secret.encode() in packed.data for secret in (TOKEN, "pass-word", typed))
    assert unpack(packed.data) == value
    with pytest.raises(ValueError, match="holds the secret in HF_TOKEN"):
        pack(np.frombuffer(TOKEN.encode() * 200, np.uint8))
    del os.environ["HF_TOKEN"]
    with pytest.raises(InputError, match="Export HF_TOKEN"):
        unpack(packed.data)


@pytest.mark.slow
def test_a_plain_loop_is_stopped_at_once_and_a_resume_replaces_its_steps(tmp_path):
    from mlflow import MlflowClient

    def loop(gate):
        import time

        for step in (10, 10**12):
            nbfinetune.log(step, loss=1, **{"val/score": nbfinetune.rank()})
            while not gate.exists():
                time.sleep(0.05)
        return nbfinetune.rank()

    run = in_background(loop, tmp_path / "gate")
    wait_for_step(run, 10)
    run.stop()
    with pytest.raises(RunError, match="stopped before its code returned"):
        run.results()
    (tmp_path / "gate").touch()
    assert nbfinetune.Run(run.name).resume().results() == [0, 1]
    assert curve(run, "val/score") == {10: 0, 10**12: 0}
    assert json.loads(cli("show", run.name, "--json").stdout)["world_size"] == 2
    with pytest.raises(InputError, match="your own code"):
        run.merge()

    tracked = json.loads((run.folder / "mlflow.json").read_text())
    client = MlflowClient(tracked["tracking_uri"])
    assert [point.step for point in client.get_metric_history(tracked["run_id"], "loss")] == [10, 10**12]
    assert client.get_run(tracked["run_id"]).data.params["function"] == "loop"


@pytest.mark.slow
@pytest.mark.usefixtures("no_mlflow")
def test_a_stopped_trainer_saves_a_checkpoint_and_its_function_goes_no_further(tiny_model, chats):
    cell = {
        "nbfinetune": nbfinetune,
        "model": str(tiny_model),
        "chats": str(chats),
        "rate": 1e-3,
        "compute": {},
    }
    exec(TRAINER, cell := cell | {"__name__": "__main__"})
    run = in_background(cell["train"], 150)
    wait_for_step(run, 2)
    run.stop()
    assert (run.status, [path.name for path in run.output.glob("checkpoint-*")]) == (
        "stopped",
        [f"checkpoint-{max(curve(run))}"],
    )
    assert "trained on" not in cli("logs", run.name).stdout
    assert len(run.resume().results()) == 2
    assert (list(curve(run)), notes(run)) == (list(range(1, 151)), "")
