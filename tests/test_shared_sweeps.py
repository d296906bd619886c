"""LoRA runs of a sweep that train by turns in one process, and halving."""

import json
import os
import signal

import psutil
import pytest

from nbfinetune import InputError, finetune
from nbfinetune.launch.team import teams_for
from nbfinetune.recipe.load import load_recipe
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.halving import Halving
from nbfinetune.runs.sweeps import Member
from tests.notebook.written_run import WrittenRun
from tests.train import grpo
from tests.train.test_rows import colours
from tests.training import curve, notes, recipe, start, wait_for_step, wait_until

pytestmark = pytest.mark.usefixtures("no_mlflow")


def claim_of(run):
    return json.loads(RunFolder(run.folder).attempts()[-1].claim.read_text())


def test_runs_share_a_process_only_if_they_can():
    def groups(at_once, *changes):
        with teams_for([recipe("org/model", "rows.jsonl", **each) for each in changes], at_once) as teams:
            return [team and teams.index(team) for team in teams]

    assert groups(1, {}, {"lora__r": 2}, {"train__adam_beta1": 0.5}) == [0, 0, 0]
    assert groups(2, {}, {}, {}, {}) == [0, 1, 0, 1] and groups(2, {}, {}) == [None, None]
    for alone in ({"lora": False}, {"load_in_4bit": True}, {"compute__processes": 2}, {"train__tf32": True}):
        assert groups(1, {}, alone, {}) == [0, None, 0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": {"halving": True}}, "halving needs values"),
        ({"sweep": {"lora.r": [1, 2], "halving": "yes"}}, "true or false"),
        ({"sweep": {"lora.r": [1, 2], "halving": True}, "data__eval": 0}, "Add `eval: 0.1`"),
        ({"sweep": {"train.beta": [1, 2], "halving": True}}, "differ in train.beta"),
    ],
)
def test_halving_that_could_not_rank_the_runs_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        finetune(recipe("org/model", __file__, **keys))


def test_a_run_with_a_device_of_its_own_is_judged_against_those_that_came_before():
    stopped = []
    for number, loss in enumerate([2.0, 3.0, 1.0, 2.5, None], 1):
        Member("grid", number, 1, halving=True).write((run := WrittenRun(f"grid.{number}")).folder)
        run.train(5)
        run.evaluate(loss)
        stopped.append(Halving.of(run.folder).stops(run.attempt, run.log))
        run.end()
    assert stopped == [False, True, False, True, True] and Halving.of(run.folder) is None


@pytest.mark.slow
def test_halving_leaves_the_best_and_each_curve_is_the_runs_own(tiny_model, chats):
    keys = {"data__eval": 4, "train__max_steps": 8, "lora__lora_dropout": 0.1, "samples": ["Hello"]}
    grid = {"train.learning_rate": [1e-5, 1e-2], "lora.r": [2, 32], "halving": True}
    sweep = start(tiny_model, chats, "grid", sweep=grid, **keys).wait()
    assert [(run.status, max(curve(run))) for run in sweep.runs] == [
        ("stopped", 2),
        ("stopped", 2),
        ("stopped", 4),
        ("finished", 8),
    ]
    assert sweep.status == "finished" and sweep.best.name == "grid.4" and "halved" in repr(sweep)
    assert len({claim_of(run)["pid"] for run in sweep.runs}) == 1
    assert "it was number 4 of 4 runs" in notes(sweep.runs[0]) and "Resumed" not in notes(sweep.best)
    with pytest.raises(InputError, match="no run to resume"):
        sweep.resume()
    assert (sweep.runs[0].merge() / "config.json").is_file()
    for run, rank in ((sweep.runs[2].resume().wait(), 2), (sweep.best, 32)):
        alone = start(tiny_model, chats, lora__r=rank, **keys).wait()
        assert curve(run) == curve(alone) and curve(run, "eval_loss") == curve(alone, "eval_loss")


@pytest.mark.slow
def test_runs_that_train_one_after_the_other_are_halved_too(tiny_model, chats):
    grid = {"train.learning_rate": [1e-3, 1e-6], "halving": True}
    sweep = start(tiny_model, chats, sweep=grid, lora=False, train__max_steps=8).wait()
    assert [(run.status, max(curve(run))) for run in sweep.runs] == [("finished", 8), ("stopped", 2)]


@pytest.mark.slow
def test_a_stop_a_failure_or_a_kill_touches_only_one_run(tiny_model, chats):
    grid = {"train.max_steps": [99_999, 99_998, 99_997, 3], "lora.target_modules": ["q_proj", "nothing"]}
    sweep = start(tiny_model, chats, sweep=grid)
    first, second, third, last = sweep.runs[::2]
    wait_for_step(first, 1)
    third.stop()
    assert (first.status, third.status) == ("running", "stopped")
    first.stop()
    assert first.output and first.status == "stopped"
    wait_for_step(second, 1)
    (worker,) = [
        child
        for child in psutil.Process(claim_of(second)["pid"]).children()
        if "nbfinetune.process.shared" in child.cmdline()
    ]
    os.kill(worker.pid, signal.SIGKILL)
    assert list(curve(last.wait())) == [1, 2, 3] and "SIGKILL" in second.error
    assert all("'nothing' matches no layer" in run.error for run in sweep.runs[1::2])

    reached = max(curve(first))
    sweep.resume()
    wait_for_step(first, reached + 1)
    assert claim_of(first)["pid"] == claim_of(third)["pid"]
    first.stop(force=True)
    wait_until(lambda: curve(second) and second.status == "running")
    sweep.stop()
    assert [run.status for run in sweep.runs[::2]] == ["stopped"] * 3 + ["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["four bits", "prefer", "classify", "rewards"])
def test_any_kind_of_run_has_its_own_curve_on_a_shared_base(ranks, tiny_model, tmp_path, kind):
    if kind == "rewards":
        asked = grpo.recipe(grpo.save_model(tmp_path / "policy"), train__max_steps=3)
    else:
        data = colours(tmp_path / "rows.jsonl", kind.replace("four bits", "chat"), 8)
        asked = recipe(tiny_model, data, load_in_4bit=kind == "four bits", train__max_steps=3)
    first, last = finetune(load_recipe(asked, {"sweep": {"train.seed": [1, 42]}})).wait().runs
    assert claim_of(first)["pid"] == claim_of(last)["pid"]
    alone = ranks.train(load_recipe(asked, {"train.seed": 42}))
    assert curve(last, "grad_norm") == pytest.approx(curve(alone, "grad_norm"), rel=1e-4)
