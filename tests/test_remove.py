"""`rm`, and the sidebar's Delete, which calls the same function."""

import os
import threading

import pytest

from nbfinetune import InputError, Run, Sweep, compare
from nbfinetune.cli.runs import rm
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.runs.files import hold_lock, write_json
from nbfinetune.runs.sweeps import Member
from tests.notebook.written_run import WrittenRun
from tests.training import start, wait_until


def written(name, model="org/model", data="org/data", state="finished", model_dir=None):
    run = WrittenRun(name)
    run.folder.recipe_file.write_text(dump_yaml({"model": str(model), "data": {"source": str(data)}}))
    if model_dir:
        write_json(run.folder.plan_file, {"model_dir": str(model_dir)})
    for part in ("output", "exports/merged", "inputs"):
        (run.folder.path / part).mkdir(parents=True)
    if state:
        run.end(state)
    return run


def adapter_for(base, folder):
    folder.mkdir()
    write_json(folder / "adapter_config.json", {"base_model_name_or_path": str(base)})
    return folder


def link_to(target, link):
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(target)
    return link


NEEDS = {
    "its result": lambda first, tmp: {"model": first},
    "its result, while waiting to be prepared": lambda first, tmp: {"model": first, "state": None},
    "its result, after failing": lambda first, tmp: {"model": first, "state": "failed"},
    "its output folder": lambda first, tmp: {"model": first / "output"},
    "its merged export": lambda first, tmp: {"model": first / "exports/merged"},
    "the base in the plan": lambda first, tmp: {"model_dir": first / "exports/merged"},
    "an adapter's base": lambda first, tmp: {"model": adapter_for(first / "output", tmp / "adapter")},
    "a link to its folder": lambda first, tmp: {"model": link_to(first / "output", tmp / "latest")},
    "linked weights": lambda first, tmp: {"model": link_to(first / "output/w", tmp / "model/w").parent},
    "its frozen rows": lambda first, tmp: {"data": first / "inputs/notebook-value-1.jsonl"},
}


@pytest.mark.parametrize("need", NEEDS)
def test_a_run_that_another_needs_stays_until_that_one_is_gone(tmp_path, need):
    first = written("first").folder.path
    second = written("second", **(settings := NEEDS[need](first, tmp_path)))
    try:
        with pytest.raises(InputError, match=r"first is needed by second.*nbfinetune rm second"):
            rm("first")
    finally:
        if not settings.get("state", "finished"):
            second.end()
    assert (first / "run.json").exists()
    rm("second")
    rm("first")
    assert not list(first.parent.iterdir())


def test_a_sweep_goes_whole_or_not_at_all(home):
    runs = [written("grid.1").folder, written("grid.2", home / "runs/grid.1").folder]
    for number, folder in enumerate(runs, 1):
        Member("grid", number, 1).write(folder)
    written("tuned", runs[1].path)
    with pytest.raises(InputError, match=r"grid\.2 is needed by tuned"):
        rm("grid")
    assert all(folder.info.exists() for folder in runs)
    rm("tuned")
    rm("grid")
    assert not list(home.glob("runs/*"))


def test_neither_a_longer_name_nor_a_damaged_run_is_in_the_way(home):
    written("sql")
    written("later", written("sql-2").folder.path)
    written("damaged").folder.recipe_file.write_text("model: [")
    rm("sql")
    assert {path.name for path in home.glob("runs/*")} == {"sql-2", "later", "damaged"}


def test_a_handle_on_a_removed_run_never_reaches_a_later_run_of_its_name():
    written("same"), written("other")
    old, both = Run("same"), compare("same", "other")
    rm("same")
    new = written("same", state=None)
    uses = lambda: old.stop(wait=False), old.resume, old.merge, lambda: old.metrics, lambda: Run(old)
    try:
        for use in uses:
            with pytest.raises(InputError, match="same has been removed"):
                use()
    finally:
        new.end()
    assert not new.attempt.stop_request.exists() and repr(old) == "<Run same: removed>"
    assert [run.name for run in both.runs] == ["other"]


@pytest.mark.slow
def test_a_run_that_is_being_removed_is_not_resumed_with_its_sweep(no_mlflow, tiny_model, chats, capsys):
    sweep = start(tiny_model, chats, "grid", train__max_steps=10**6, sweep={"lora.r": [2, 4]})
    sweep.stop(force=True)
    going, staying = sweep.runs
    mlflow_at_work = hold_lock(going.folder / "mlflow.lock")
    (removal := threading.Thread(target=rm, args=[going.name])).start()
    try:
        wait_until(lambda: "Waiting for MLflow" in capsys.readouterr().err, 20)
        Sweep("grid").resume()
        with pytest.raises(InputError, match=r"grid\.1 is being deleted"):
            going.resume()
        assert going.status == "stopped" and staying.status in ("queued", "running")
    finally:
        os.close(mlflow_at_work)
        removal.join()
    assert sweep.runs == [staying] and not going.folder.exists()
