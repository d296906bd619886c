"""Processes are killed: the user's, a rank, the supervisor, or all of them."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nbfinetune
from nbfinetune import RunError
from nbfinetune.runs.folder import RunFolder
from tests.cluster.slurm import listening_on, ranks_of
from tests.faults.runs import (
    all_gone,
    as_yaml,
    family,
    kill,
    programs_of,
    resume_with_no_torch,
    saved_steps,
    supervisor_of,
)
from tests.notebook.conftest import jupyter_lab, own_jupyter_folders  # noqa: F401
from tests.training import cli, curve, notes, own_imports, wait_until

pytestmark = pytest.mark.slow


def attach(name):
    return nbfinetune.Run(wait_until(lambda: RunFolder.find(name)).path)


def test_a_run_outlives_its_kernel_and_the_jupyter_server(tmp_path, faults):
    import requests
    from jupyter_client import BlockingKernelClient

    faults.arm("wait")
    (root := tmp_path / "notebooks").mkdir()
    with jupyter_lab(root, "token") as url:
        started = requests.post(
            f"{url}api/kernels", headers={"Authorization": "token token"}, timeout=60
        ).json()
        runtime = Path(os.environ["JUPYTER_RUNTIME_DIR"])
        kernel = BlockingKernelClient(connection_file=str(runtime / f"kernel-{started['id']}.json"))
        kernel.load_connection_file()
        kernel.start_channels(hb=False)  # a kernel that is still starting has no heartbeat
        kernel.wait_for_ready(120)
        kernel.execute("%load_ext nbfinetune")
        kernel.execute(f"%%finetune --name mine --wait\n{as_yaml(faults)}")
        run = faults.until_struck(attach("mine"))
        kernel.stop_channels()
        server = psutil.Process(json.loads(next(runtime.glob("jpserver-*.json")).read_text())["pid"])
        for process in server.children():  # Jupyter ends a kernel with its whole group
            os.killpg(process.pid, signal.SIGKILL)
        server.kill()
    assert run.status == "running"
    faults.check_ends_well(nbfinetune.Run("mine"))
    assert "Resumed" not in notes(run)


def test_a_run_outlives_its_terminal(tmp_path, faults):
    faults.arm("wait")
    (tmp_path / "recipe.yaml").write_text(as_yaml(faults))
    screen, terminal = pty.openpty()
    command = [sys.executable, "-P", "-m", "nbfinetune", "run", tmp_path / "recipe.yaml", "--name", "mine"]
    shell = subprocess.Popen(
        command, stdin=terminal, stdout=terminal, stderr=terminal, start_new_session=True
    )
    run = faults.until_struck(attach("mine"))
    os.close(screen)
    os.close(terminal)
    os.killpg(shell.pid, signal.SIGHUP)
    assert shell.wait() != 0
    faults.lift()
    assert "mine: finished" in cli("wait", "mine").stdout
    assert "Resumed" not in notes(run)
    faults.check_ends_well(run)


def test_one_rank_that_is_killed_or_raises_ends_all_with_its_own_cause(faults):
    run = resume_with_no_torch(faults.paused())
    processes = family(run)
    ranks_of(run.folder)[1].kill()
    assert all_gone(processes)
    assert run.status == "failed" and run.error.startswith("Rank 1 was killed (SIGKILL)")
    assert "ran out of memory: lower train.max_length" in run.error  # it is how the system ends a rank too

    faults.arm("fail")
    faults.until_struck(run.resume())
    assert all_gone(family(run))
    with pytest.raises(RunError, match=r"(?s)Rank 1 failed: ArithmeticError: this rank is unwell.*in fail"):
        run.wait()
    faults.check_ends_well(run)


def test_nothing_outlives_a_killed_supervisor(faults):
    run = faults.paused()
    assert listening_on(ranks_of(run.folder)) == {"127.0.0.1"}
    processes, ranks = family(resume_with_no_torch(run)), ranks_of(run.folder)
    assert not any("libtorch" in mapped.path for mapped in supervisor_of(run).memory_maps())
    ranks[0].suspend()  # even a rank that is stuck
    supervisor_of(run).kill()
    assert all_gone(processes)
    assert run.status == "failed" and f"nbfinetune resume {run.name}" in run.error
    faults.check_ends_well(run)


@pytest.mark.parametrize("moment", ["subprocess.Popen", "os.rename"])
def test_a_launcher_that_is_killed_leaves_no_run_that_trains_unseen(tmp_path, home, faults, moment):
    (tmp_path / "recipe.yaml").write_text(as_yaml(faults))
    script = (
        "import os, sys, nbfinetune\n"
        "def die(event, arguments):\n"
        f"    if event == {moment!r} and 'attempts/1' in str(arguments) + os.environ.get('SEEN', ''):\n"
        "        os.kill(os.getpid(), 9)\n"
        "    if event == 'os.rename' and 'run.json' in str(arguments):\n"
        "        os.environ['SEEN'] = 'attempts/1'\n"
        "sys.addaudithook(die)\n"
        "nbfinetune.finetune(sys.argv[1], 'mine')"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "recipe.yaml"]).returncode == -9
    if moment == "os.rename":
        assert json.loads(cli("ls", "--json").stdout) == []
        assert not list(home.glob("runs/*/attempts/[0-9]*"))
    else:
        assert attach("mine").status == "failed"
        faults.check_ends_well(attach("mine"))


def test_after_a_power_cut_a_run_is_not_running_though_its_process_id_is_in_use(faults):
    run = faults.paused()
    processes = family(run)
    for process in processes:
        process.suspend()
    kill(processes)
    assert all_gone(processes)
    with subprocess.Popen(["sleep", "600"]) as stranger, contextlib.ExitStack() as after:
        after.callback(stranger.kill)
        claim = run.folder / "attempts/1/claim.json"
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"pid": stranger.pid}))
        with (run.folder / "attempts/1/events.jsonl").open("ab") as events:
            events.write(bytes(4096))  # a block that never reached the disk
        assert run.status == "failed"
        run.stop(force=True)
        faults.check_ends_well(run)
        assert stranger.poll() is None


@pytest.mark.parametrize(("rank", "step"), [(0, 10), (1, 20)])
def test_a_checkpoint_that_is_half_written_is_ignored_and_the_one_before_is_still_there(faults, rank, step):
    faults.arm("wait", rank=0, opening=f"checkpoint-{step}/trainer_state.json")
    run = faults.until_struck(faults.start())
    assert (run.folder / f"checkpoints/checkpoint-{step}/optimizer.pt").exists()
    ranks_of(run.folder)[rank].kill()
    with pytest.raises(RunError, match=f"Rank {rank} was killed"):
        run.wait()
    assert saved_steps(run)[-1] == step - 5
    faults.check_ends_well(run)
    assert f"Resumed from the checkpoint of step {step - 5}." in notes(run)


def test_a_kill_between_the_last_checkpoint_and_the_output_trains_no_further(faults):
    run = faults.start().wait()
    (run.folder / "attempts/1/exit.json").unlink()
    run.output.rename(run.folder / ".output.partial")
    wait_until(lambda: run.status == "failed", 30)
    faults.check_ends_well(run)


def test_an_event_that_is_half_written_is_ignored(faults):
    faults.arm("die_in_an_event", rank=0)
    run = faults.start()
    with pytest.raises(RunError, match="Rank 0 was killed"):
        run.wait()
    assert list(curve(run)) == list(range(1, 8))
    faults.check_ends_well(run)


def test_a_kill_while_an_extension_compiles_leaves_no_compiler_and_no_lock_to_hang_on(
    tmp_path, monkeypatch, faults, need_program
):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    need_program("c++", "g++")
    need_program("ninja", "ninja-build")
    os.mkfifo(header := tmp_path / "slow.h")  # the compiler waits on it
    (tmp_path / "planted.cpp").write_text('#include "slow.h"\n')
    faults.arm("compile_an_extension", source=str(tmp_path / "planted.cpp"))
    with own_imports():
        run = faults.until_struck(faults.start())
    wait_until(lambda: any(name.startswith("cc1") for name in programs_of(run)) or run.error)
    processes = family(run)
    ranks_of(run.folder)[1].kill()
    assert all_gone(processes)
    assert list(tmp_path.glob("nbfinetune-*/extensions/*/planted/lock"))

    header.unlink()
    header.touch()
    faults.arm("compile_an_extension", source=str(tmp_path / "planted.cpp"))
    faults.check_ends_well(run.resume().wait(timeout=240))
    assert list(tmp_path.glob("nbfinetune-*/extensions/*/planted/planted.so"))
