"""The disk, the memory, the numbers or the data go wrong."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from nbfinetune import InputError, RunError
from tests.faults.runs import all_gone, family, saved_steps
from tests.training import cli, curve, weights

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk(home):
    home.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", home]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting a small disk needs root, on Linux")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


def fill(path, but):
    path.write_bytes(bytes(shutil.disk_usage(path.parent).free - but))


@pytest.mark.cold
@pytest.mark.parametrize("room", [0, 200_000], ids=["at once", "in a checkpoint"])
def test_a_full_disk_is_named_and_what_was_written_before_is_whole(faults, small_disk, room):
    run = faults.paused()
    processes = family(run)
    fill(small_disk / "filler", but=room)
    faults.lift()
    with pytest.raises(RunError, match=f"disk .*is full.*Free some space.*nbfinetune resume {run.name}"):
        run.wait()
    assert all_gone(processes)
    assert saved_steps(run) == [5]
    assert list(curve(run))[:7] == list(range(1, 8))
    for start in (run.resume, faults.start):
        with pytest.raises(InputError, match="is full"):
            start()
    (small_disk / "filler").unlink()
    faults.check_ends_well(run)


def test_a_lack_of_memory_is_named_with_the_setting_to_change(faults):
    """Here the GPU's error is raised by hand. tests/test_gpu.py has the real one."""
    faults.arm("exhaust_the_host")
    run = faults.start()
    with pytest.raises(RunError, match=r"Rank 1 ran out of host memory.*lower train\.max_length"):
        run.wait()
    faults.arm("exhaust_the_gpu", step=1)
    with pytest.raises(RunError, match=r"Rank 1 ran out of GPU memory.*lower train\.max_length"):
        run.resume().wait()


def test_a_loss_that_turns_nan_stops_the_run_and_the_last_good_checkpoint_stays(faults):
    faults.arm("spoil_the_weights", step=9)  # so step 10, which would be saved, is the first to show it
    run = faults.start()
    with pytest.raises(RunError, match=r"At step 10 the (loss|gradient) became NaN"):
        run.wait()
    assert saved_steps(run) == [5]
    assert all(
        np.isfinite(array).all() for array in weights(run.folder / "checkpoints/checkpoint-5").values()
    )
    faults.check_ends_well(run)


def test_a_resume_can_change_where_the_run_trains_and_nothing_else(faults):
    run = faults.paused()
    run.stop(force=True)
    faults.lift()
    for refused in ("train.max_steps=3", "compute.strategy=fsdp", "compute.gpus=1", "compute.processes=0"):
        assert cli("resume", run.name, refused).returncode == 2
    assert cli("resume", run.name, "compute.processes=1").returncode == 0
    assert (run.recipe.compute.processes, list(run.folder.glob("attempts/2/rank-1.log"))) == (1, [])
    assert curve(run) == pytest.approx(faults.losses, abs=1e-4)


@pytest.mark.cold
def test_a_resume_trains_on_the_data_that_the_run_began_with(tmp_path, faults):
    faults.data = shutil.copy(faults.data, tmp_path / "chats.jsonl")
    run = faults.paused()
    run.stop(force=True)
    faults.data.write_text(faults.data.read_text().replace("Count", "Walk"))
    shutil.rmtree(run.folder.parent.parent / "cache")
    faults.check_ends_well(run)
