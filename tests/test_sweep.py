import json
import re
import threading

import pytest

from nbfinetune import InputError, Recipe, Sweep, compare, finetune
from nbfinetune.api import finetune as finetune_module
from nbfinetune.api.finetune import recipes_of
from nbfinetune.notebook.live.joint_feed import JointFeed
from nbfinetune.notebook.live.still import still_bundle
from nbfinetune.plan.hardware.placement import Gpu
from nbfinetune.recipe.load import dump_yaml, load_recipe, parse_overrides
from nbfinetune.runs.status import request_stop
from nbfinetune.runs.sweeps import Member
from nbfinetune.supervisor.turn import wait_for_turn
from tests.notebook.written_run import WrittenRun
from tests.training import cli, recipe, waiting_for

BASE = {"model": "org/model", "data": {"source": "/rows.jsonl", "eval": 0.1}}


def written(name, eval_loss=None, state="finished", **changes):
    run = WrittenRun(name, max_steps=20)
    keys = load_recipe(BASE, {key.replace("__", "."): value for key, value in changes.items()})
    run.folder.recipe_file.write_text(dump_yaml(keys.model_dump(mode="json", exclude_unset=True)))
    run.train(20, loss=3 - (eval_loss or len(name)) / 10)
    if eval_loss:
        run.evaluate(eval_loss)
    run.end(state, "It broke." if state == "failed" else None)
    return run


def test_a_sweep_is_every_combination_and_can_be_given_as_overrides():
    given = load_recipe(BASE, parse_overrides(["sweep.lora.r=[8,16]", "sweep.data=[/a.csv, /b.csv]"]))
    points = [(each.lora.r, each.data.source, each.data.eval, each.sweep) for each in recipes_of(given)]
    assert points == [(r, source, 0.1, {}) for r in (8, 16) for source in ("/a.csv", "/b.csv")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": {"lora.r": 8}}, "lora.r needs a list of values"),
        ({"sweep": {"lora.r": []}}, "lora.r needs a list of values"),
        ({"sweep": {"lora.rank": [8]}}, "sweep: lora.rank: unknown key. Did you mean r?"),
        ({"sweep": {"lora.r": [8, 0]}}, "sweep: lora.r: must be"),
        ({"sweep": {"train.seed": range(9), "lora.r": range(1, 9)}}, "72 runs, and a sweep may have 64"),
        ({"sweep": {"lora.r": [8]}, "register_as": "x"}, "sweep.best.register()"),
        ({"sweep": {"data": [__file__, "/absent.jsonl"]}}, "no file or folder '/absent.jsonl'"),
    ],
)
def test_a_sweep_with_one_wrong_point_starts_nothing(home, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        finetune(BASE | keys)
    assert not list(home.glob("runs/*"))


@pytest.mark.parametrize(
    ("compute", "host_gib", "at_once"),
    [
        ({}, 99, 4),
        ({"gpus": 2}, 99, 2),
        ({}, 7, 2),
        ({}, 1, 1),
        ({"gpus": 0}, 99, 1),
        ({"gpus": [1]}, 99, 1),
        ({"slurm": {}}, 1, None),
    ],
)
def test_as_many_train_at_once_as_there_are_gpus_and_memory_for(monkeypatch, compute, host_gib, at_once):
    monkeypatch.setattr(
        finetune_module, "visible_gpus", lambda: [Gpu(n, "", "", 1, 1, (9, 0)) for n in range(4)]
    )
    monkeypatch.setattr(finetune_module, "free_host_memory", lambda: host_gib * 2**30)
    assert finetune_module.runs_at_once([Recipe(**BASE, compute=compute)]) == at_once


def test_a_run_waits_until_one_of_those_ahead_has_ended():
    runs, answers = [WrittenRun(f"grid.{n}") for n in (1, 2, 3, 4)], {}
    for number, run in enumerate(runs, 1):
        Member("grid", number, at_once=2).write(run.folder)

    def wait(run):
        answers[run.name] = wait_for_turn(run.folder, run.attempt, run.log)

    third, fourth = (threading.Thread(target=wait, args=[run]) for run in runs[2:])
    for run in runs[2:]:
        run.attempt.claim.unlink()
    third.start()
    fourth.start()
    third.join(0.2)
    assert not answers
    runs[1].end("failed", "It broke.")
    third.join()
    request_stop(runs[3].attempt)
    fourth.join()
    assert answers == {"grid.3": True, "grid.4": False}
    for run in (runs[0], *runs[2:]):
        run.end()


def test_a_comparison_shows_only_what_differs_and_names_the_best_finished_run():
    written("low", 1.5, lora__r=8)
    written("full", 1.2, lora=False, train__seed=42)
    written("broken", 0.1, "failed", lora__r=16)
    comparison = compare("low", ["full", "broken"], "low")
    table = comparison.table
    assert list(table.columns) == [
        "status",
        "step",
        "lora.r",
        "lora",
        "eval_loss",
        "loss",
        "tokens_per_second",
    ]
    assert table.eval_loss.to_dict() == {"low": 1.5, "full": 1.2, "broken": 0.1}
    assert comparison.best.name == "full"
    assert repr(comparison).endswith("broken: It broke.\nBest: full, with the lowest eval loss (1.2).")
    assert [trace.name for trace in comparison.figure().data][:3] == ["low", "full", "broken"]


def test_a_comparison_says_when_its_best_means_little():
    written("a")
    written("abc", model="other/model")
    WrittenRun("function", max_steps=None).end()
    said = repr(compare("a", "abc", "function"))
    assert "Best: abc, with the lowest training loss" in said and "differ in model" in said
    with pytest.raises(InputError, match="Did you mean abc"):
        compare("a", "abd")
    with pytest.raises(InputError, match="not a int"):
        compare(3)


def test_a_sweeps_view_goes_on_without_a_run_that_is_removed():
    runs = [written(f"grid.{n}", n, lora__r=n) for n in range(1, 13)]
    for number, run in enumerate(runs, 1):
        Member("grid", number, 1).write(run.folder)
    feed = JointFeed([run.folder for run in runs], "grid")
    assert feed.poll() is None and "image/png" in still_bundle(feed, "key")
    runs[0].folder.remove()
    assert feed.poll()["status"]["verdict"].startswith("Best: grid.2,")
    assert [run.name for run in Sweep("grid").runs] == [f"grid.{n}" for n in range(2, 13)]


@pytest.mark.slow
def test_the_command_line_stops_resumes_compares_and_removes_a_sweep(
    no_mlflow, tiny_model, chats, home, tmp_path
):
    held = recipe(tiny_model, chats, compute__setup=waiting_for(home / "runs/grid.2/requests/stop-1"))
    (tmp_path / "r.yaml").write_text(held.model_dump_json(exclude_unset=True))
    grid = "sweep.lora.target_modules=[nothing, q_proj]"
    assert cli("run", tmp_path / "r.yaml", grid, "--name", "grid", "--detach").stdout == "grid\n"
    assert cli("stop", "grid").stdout == "grid: stopped\n"
    resumed = cli("resume", "grid")
    assert resumed.returncode == 0 and "Best: grid.2" in resumed.stdout, resumed.stderr
    rows = json.loads(cli("compare", "grid", "--json").stdout)
    assert [(row["status"], *row["lora.target_modules"]) for row in rows] == [
        ("failed", "nothing"),
        ("finished", "q_proj"),
    ]
    assert cli("rm", "grid").returncode == 0 and not list(home.glob("runs/*"))
