"""Many runs, or many resumes, at one moment."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import nbfinetune
from nbfinetune.plan.hardware.placement import Gpu, Placement
from nbfinetune.supervisor.devices import claim_gpus
from tests.cluster.slurm import ranks_of
from tests.faults.runs import as_yaml, in_mlflow
from tests.training import curve, wait_until


def at_once(commands):
    """Each has done its imports before any goes on."""
    script = "import sys; from nbfinetune.cli import main; print(flush=True); sys.stdin.read(); main()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    started = [
        subprocess.Popen([sys.executable, "-c", script, *words], text=True, **pipes) for words in commands
    ]
    for process in started:
        process.stdout.readline()
    for process in started:
        process.stdin.close()
    return [((process.stdout.read() + process.stderr.read()).strip(), process.wait()) for process in started]


@pytest.mark.slow
@pytest.mark.cold
def test_ten_runs_started_at_once_share_no_folder_port_or_mlflow_run(tmp_path, home, monkeypatch, faults):
    monkeypatch.delenv("NBFINETUNE_TRACKING")
    (recipe := tmp_path / "recipe.yaml").write_text(as_yaml(faults))
    faults.arm("wait")
    names = ["twin", "twin", *(f"run{n}" for n in range(8))]
    said = at_once(["run", recipe, "--detach", "--name", name] for name in names)
    assert sorted(said) == sorted((name, 0) for name in ["twin-2", *names[1:]])
    runs = [nbfinetune.Run(name) for name, _ in said]
    wait_until(lambda: all(len(ranks_of(run.folder)) == 2 for run in runs))
    assert len({ranks_of(run.folder)[0].environ()["MASTER_PORT"] for run in runs}) == 10
    for run in runs:
        faults.check_ends_well(run)
    for run in runs:
        assert in_mlflow(run.wait()) == sorted(curve(run).items())
    with closing(sqlite3.connect(home / "mlflow.db")) as store:
        assert store.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert store.execute("select count(*) from runs").fetchall() == [(10,)]


@pytest.mark.slow
def test_of_several_resumes_at_once_one_is_taken(faults):
    run = faults.paused()
    run.stop(force=True)
    faults.arm("wait", step=1)
    said = at_once([["resume", run.name, "--detach"]] * 4)
    assert sorted(status for _, status in said) == [0, 2, 2, 2], said
    assert len(list(run.folder.glob("attempts/*"))) == 2
    faults.check_ends_well(run)


def test_runs_that_claim_gpus_at_once_never_share_one(home):
    """With described GPUs, and real processes and locks."""
    home.mkdir()
    gpus = [Gpu(index, f"GPU-{index}", "card", 2**33, 2**33, (9, 0)) for index in range(7)]
    (reports, report), (hold, release) = os.pipe(), os.pipe()
    children = []
    for _ in range(10):
        if pid := os.fork():
            children.append(pid)
            continue
        os.close(release)
        claimed = claim_gpus(Placement(2, gpus)) or []
        os.write(report, " ".join(gpu.uuid for gpu in claimed).encode() + b"\n")
        os.read(hold, 1)
        os._exit(0)
    with os.fdopen(reports) as lines:
        claims = [lines.readline().split() for _ in children]
    for descriptor in (release, report, hold):
        os.close(descriptor)
    for pid in children:
        os.waitpid(pid, 0)
    assert sorted(map(len, claims)) == [0] * 7 + [2] * 3
    assert len({uuid for claim in claims for uuid in claim}) == 6
    assert len(claim_gpus(Placement(7, gpus))) == 7  # each is free once its holder has ended
