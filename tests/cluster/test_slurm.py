"""Runs on a real Slurm cluster of two nodes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nbfinetune import InputError, RunError
from nbfinetune.launch import slurm as scheduler
from nbfinetune.launch.script import launch_script
from nbfinetune.plan.plan import STAGED_MODEL
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.runs.events import History
from nbfinetune.runs.folder import RunFolder
from tests.cluster.slurm import (
    AWKWARD,
    TWO_NODES,
    job_of,
    jobs,
    listening_on,
    output_of,
    processes_of,
    ranks_of,
)
from tests.faults.runs import STEPS
from tests.training import cli, curve, notes, own_imports, recipe, start, wait_for_step, wait_until, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]


def start_again_soon(run, job):
    """A requeued job is shown as queued, with Slurm's reason, and then trains on. Returns its last step."""
    attempts = len(list(run.folder.glob("attempts/*")))
    wait_until(lambda: f"job {job}: pending" in repr(run) or run.status == "failed")
    assert run.status == "queued", run.error
    reached = max(curve(run))
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now")
    wait_until(lambda: (run.folder / f"attempts/{attempts + 1}/claim.json").exists() or run.error)
    wait_until(lambda: run.status != "queued")
    return reached


def test_two_nodes_give_the_local_losses_through_a_requeue_and_the_time_limit(tmp_path, monkeypatch, faults):
    monkeypatch.delenv("NBFINETUNE_TRACKING")
    faults.data = shutil.copy(faults.data, tmp_path / "chats.jsonl")
    # As in a JupyterLab that itself runs in a job.
    outer = {"SLURM_JOB_ID": "999", "SLURM_CPU_BIND": "mask_cpu:0x4000", "SLURM_MEM_PER_CPU": "999999"}
    for name, value in (outer | {"SLURM_NTASKS": "7", "SBATCH_PARTITION": "other"}).items():
        monkeypatch.setenv(name, value)
    faults.arm("wait", step=3)
    run = faults.start(**TWO_NODES | {"compute__slurm": {"partition": "gpu", "time": "1:00:00"}})
    wait_until(lambda: jobs() or run.error)
    faults.data.unlink()  # it was read before the job was submitted
    job = job_of(run.folder)

    ranks = ranks_of(faults.until_struck(run).folder)
    assert [rank.environ()["SLURMD_NODENAME"] for rank in ranks] == ["n1", "n2"]
    assert listening_on(ranks) == {"127.0.0.1"}
    output_of("scontrol", "requeue", job)
    wait_until((run.folder / "attempts/1/interrupted").exists, 60)
    faults.arm("wait", step=2)  # of the next attempt
    first = start_again_soon(run, job)

    faults.until_struck(run)
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # within the warning's 300 s
    wait_until((run.folder / "attempts/2/interrupted").exists, 120)
    faults.lift()
    second = start_again_soon(run, job)

    run.wait()
    assert 3 <= first < second < STEPS
    assert "Slurm is ending the job" in notes(run) and "warns of the job's time limit" in notes(run)
    for step in (first, second):
        assert f"Resumed from the checkpoint of step {step}." in notes(run)
    assert curve(run) == pytest.approx(faults.losses, abs=1e-4)
    for name, array in weights(run.output).items():
        np.testing.assert_allclose(array, faults.weights[name], atol=1e-4)

    samples = History(RunFolder(run.folder)).hardware
    assert {(sample["node"], sample["host"]) for sample in samples} == {(0, "n1"), (1, "n2")}
    titles = [note.text for note in run.figure().layout.annotations]
    assert {"CPU (%)", "Disk (MiB/s)", "Network (MiB/s)"} <= set(titles)

    from mlflow import MlflowClient

    client = MlflowClient((tracking := json.loads((run.folder / "mlflow.json").read_text()))["tracking_uri"])
    logged = client.get_metric_history(tracking["run_id"], "loss")
    assert sorted(point.step for point in logged) == list(range(1, STEPS + 1))


@pytest.mark.usefixtures("no_mlflow")
def test_stop_leaves_no_job_no_rank_and_no_staged_copy_and_a_lost_rank_is_named(
    tmp_path, monkeypatch, tiny_model, chats
):
    monkeypatch.setenv("NBFINETUNE_HOME", str(tmp_path / f'home "{AWKWARD}"'))
    monkeypatch.chdir(tmp_path)
    scratch, venv = tmp_path / "scratch", tmp_path / "venv"
    (scratch / "nbfinetune-stage-of-somebody").mkdir(parents=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "tests.pth").write_text("\n".join(sys.path))
    settings = {
        "train__max_steps": 10**6,
        "compute__env__TMPDIR": str(scratch),
        "compute__env__NOTE": f"{AWKWARD}\n$HOME",
        "compute__setup": f"source {venv}/bin/activate",
        "compute__stage": ["model", "environment"],
    }
    with own_imports():  # from the staged environment
        run = start(tiny_model, chats, **TWO_NODES | settings)
    wait_for_step(run, 2)
    copies = []
    for rank in ranks_of(run.folder):
        assert rank.environ()["NOTE"] == f"{AWKWARD}\n$HOME"
        copy = rank.cmdline()[0].removesuffix("/environment/bin/python")
        assert rank.environ()[STAGED_MODEL] == f"{copy}/model"
        assert weights(Path(copy, "model")).keys() == weights(tiny_model).keys()
        copies.append(Path(copy))
    assert len(set(copies)) == 2 and {copy.parent for copy in copies} == {scratch}

    run.stop()
    assert (run.status, jobs(), processes_of(run.folder)) == ("stopped", [], [])
    (checkpoint,) = whole_checkpoints(RunFolder(run.folder))
    assert checkpoint.step == max(curve(run))
    assert f"{copies[0]}/model" in (checkpoint.path / "adapter_config.json").read_text()  # what was loaded
    assert [path.name for path in scratch.glob("nbfinetune-stage-*")] == ["nbfinetune-stage-of-somebody"]
    assert json.loads((run.output / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tiny_model
    )
    assert (run.folder / f"slurm-{job_of(run.folder)}.log").exists()
    assert not list(tmp_path.rglob("pwned"))

    wait_for_step(run.resume(), max(curve(run)) + 2)
    ranks_of(run.folder)[1].kill()
    with pytest.raises(RunError, match="Rank 1 was killed"):
        run.wait()
    wait_until(lambda: not (jobs() or processes_of(run.folder)), 60)


@pytest.mark.usefixtures("no_mlflow")
def test_a_job_that_is_held_cancelled_or_fails_to_set_up_shows_why(tiny_model, chats):
    settings = {"compute__slurm": {"hold": True}, "compute__setup": "no-such-module load cuda"}
    run = start(tiny_model, chats, **settings)
    wait_until(lambda: "JobHeldUser" in repr(run) or run.error)
    shown = json.loads(cli("show", run.name, "--json").stdout)
    assert (shown["status"], shown["detail"]) == ("queued", f"Slurm job {jobs()[0]}: pending (JobHeldUser)")
    run.stop()
    assert (run.status, jobs()) == ("stopped", [])

    run.resume()
    output_of("scancel", wait_until(jobs)[0])
    with pytest.raises(RunError, match=r"Slurm job \d+ was cancelled"):
        run.wait()

    run.resume()
    output_of("scontrol", "release", wait_until(jobs)[0])
    with pytest.raises(RunError, match=r"(?s)failed \(NonZeroExitCode\).*no-such-module: command not found"):
        run.wait()


@pytest.mark.usefixtures("no_mlflow")
def test_a_mistake_in_the_recipe_is_found_before_any_job_is_queued(tiny_model, chats):
    run = start(tiny_model, chats, lora__target_modules=["no_such_proj"], **TWO_NODES)
    with pytest.raises(InputError, match="no_such_proj"):
        run.wait()
    assert not list(run.folder.glob("attempts/*/job.json"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"compute__slurm": {"partition": "nowhere"}}, "invalid partition specified: nowhere"),
        ({"compute__slurm": {"partiton": "gpu"}}, "unrecognized option '--partiton=gpu'"),
        ({"compute__slurm": {}, "compute__nodes": 3}, "node configuration is not available"),
        ({"compute__slurm": {}, "compute__gpus": 4}, "node configuration is not available"),
    ],
)
@pytest.mark.cold
def test_a_job_that_slurm_refuses_is_bad_input_and_leaves_no_run(home, tiny_model, chats, settings, reason):
    with pytest.raises(InputError, match=f"Slurm refuses the job: .*{reason}"):
        start(tiny_model, chats, **settings)
    assert not home.exists()


def test_a_job_may_wait_for_a_node_that_is_out_of_service(tmp_path):
    compute = recipe("org/model", "data", **TWO_NODES).compute
    output_of("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=repair")
    try:
        assert scheduler.check_accepted(compute, RunFolder(tmp_path)) is None
    finally:
        output_of("scontrol", "update", "NodeName=n2", "State=RESUME")


def test_the_script_by_itself_asks_for_what_the_recipe_says(tmp_path):
    comment = f'{AWKWARD} "quoted" back\\slash'
    options = {"hold": True, "comment": comment, "time": "2:00:00", "mem": "1G"}
    asked = recipe("org/model", "data", compute__gpus=2, compute__nodes=2, compute__slurm=options)
    (script := tmp_path / "job.sh").write_text(launch_script(asked, RunFolder(tmp_path / "sql"), 1))
    job = output_of("sbatch", "--parsable", script).strip()
    shown = output_of("squeue", "--noheader", f"--jobs={job}", "--format=%j|%D|%b|%c|%l|%m|%k").strip()
    assert shown.replace("gres/", "gres:") == f"sql|2|gres:gpu:2|8|2:00:00|1G|{comment}"
