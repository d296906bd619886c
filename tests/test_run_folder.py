import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbfinetune import InputError
from nbfinetune.runs import checkpoints
from nbfinetune.runs.events import EventLog, History, read_events
from nbfinetune.runs.files import hold_lock, whole_folder, write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.secrets import redact


@pytest.fixture
def folder():
    made = RunFolder.create("sql")
    made.publish()
    return made


def log_of(folder, number):
    folder.attempt(number).path.mkdir(parents=True)
    return EventLog(folder.attempt(number).events)


def test_runs_made_at_once_under_one_name_each_get_a_folder():
    with ThreadPoolExecutor(8) as pool:
        names = {folder.name for folder in pool.map(RunFolder.create, ["sql"] * 8)}
    assert names == {"sql", *(f"sql-{n}" for n in range(2, 9))}


@pytest.mark.parametrize("name", ["../out", "a/b", "", ".hidden", "-x", "a b", "a\n", "x" * 81])
def test_a_name_that_is_not_one_folder_is_refused(name):
    with pytest.raises(InputError, match="cannot be a run's name"):
        RunFolder.create(name)


def test_a_misspelt_name_gets_the_nearest(folder):
    with pytest.raises(InputError, match="Did you mean sql"):
        RunFolder.open("sqll")


def test_a_run_from_a_newer_version_is_refused(folder):
    write_json(folder.info, {"format": 99, "nbfinetune": "9.0"})
    with pytest.raises(InputError, match="Upgrade nbfinetune"):
        RunFolder.open("sql")


def test_a_half_written_event_waits_until_it_is_whole(folder):
    log_of(folder, 1).phase("loading")
    with folder.attempt(1).events.open("a") as file:
        print('{"kind": "phase", "pha', end="", file=file, flush=True)
        first, cursor = read_events(folder, {})
        print('se": "training"}', file=file, flush=True)
    second, _ = read_events(folder, cursor)
    assert [[event["phase"] for event in events] for events in (first, second)] == [["loading"], ["training"]]


def test_steps_past_the_checkpoint_that_a_resume_starts_from_are_dropped(folder):
    first = log_of(folder, 1)
    first.write("start", step=0, max_steps=9)
    for step in range(1, 6):
        first.write("metrics", step=step, loss=1.0)
    following = History(folder)
    second = log_of(folder, 2)
    second.write("start", step=2, max_steps=9)
    second.write("metrics", step=3, loss=float("nan"))
    second.write("metrics", step=3, eval_loss=4.0)
    following.update()
    for history in (following, History(folder)):
        assert {step: row["loss"] for step, row in history.rows.items()} == {1: 1.0, 2: 1.0, 3: None}
        assert history.rows[3]["eval_loss"] == 4.0


def test_a_run_is_alive_exactly_while_its_lock_is_held(folder):
    log_of(folder, 1)
    lock = hold_lock(folder.attempt(1).alive)
    assert status_of(folder).state == "queued"
    write_json(folder.attempt(1).claim, {"pid": os.getpid()})
    assert status_of(folder).state == "running"
    os.close(lock)
    assert status_of(folder).state == "failed"  # though that process id is in use
    assert "nbfinetune resume sql" in status_of(folder).error


def test_only_whole_checkpoints_count_and_the_best_is_kept(folder):
    for step, eval_loss in ((1, 2.0), (2, 1.0), (3, None), (4, 3.0), (5, None), (10, None)):
        path = checkpoints.checkpoint_path(folder, step)
        path.mkdir(parents=True)
        (path / "optimizer.pt").write_text("state")
        if step != 10:
            checkpoints.mark_complete(checkpoints.Checkpoint(path, step, eval_loss))
    (checkpoints.checkpoint_path(folder, 5) / "optimizer.pt").write_text("cut")
    assert [checkpoint.step for checkpoint in checkpoints.whole_checkpoints(folder)] == [1, 2, 3, 4]
    checkpoints.prune(folder, keep=1)
    assert sorted(path.name for path in folder.checkpoints.iterdir()) == ["checkpoint-2", "checkpoint-4"]


def test_a_checkpoint_that_cannot_be_removed_yet_ends_no_run(folder, monkeypatch):
    def still_open_on_nfs(*_, **__):
        raise OSError(errno.ENOTEMPTY, "Directory not empty")

    for step in (1, 2):
        (path := checkpoints.checkpoint_path(folder, step)).mkdir(parents=True)
        checkpoints.mark_complete(checkpoints.Checkpoint(path, step, None))
    with monkeypatch.context() as patched:
        patched.setattr(os, "rmdir", still_open_on_nfs)
        checkpoints.prune(folder, keep=1)
    assert [checkpoint.step for checkpoint in checkpoints.whole_checkpoints(folder)] == [2]
    checkpoints.prune(folder, keep=None)
    assert [path.name for path in folder.checkpoints.iterdir()] == ["checkpoint-2"]


def test_a_folder_whose_writing_fails_leaves_the_old_one(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old").touch()
    with pytest.raises(ZeroDivisionError), whole_folder(tmp_path / "out") as draft:
        (draft / "new").write_text(str(1 / 0))
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "old"]


def test_secrets_are_taken_out_of_text(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "planted-password")
    text = f"planted-password at postgresql://me:p@ss@db/mlflow with hf_{'a' * 34}"
    assert redact(text) == "*** at postgresql://me:***@db/mlflow with ***"
