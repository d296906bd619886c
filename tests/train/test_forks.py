"""A run that begins at another's checkpoint."""

import numpy as np
import pytest

import nbfinetune
from nbfinetune import InputError
from nbfinetune.api.remove import remove
from nbfinetune.examples import parcels
from nbfinetune.inference import rows as scoring
from nbfinetune.inference.chat import chat
from nbfinetune.runs.folder import RunFolder
from tests import tiny
from tests.train import grpo
from tests.train.test_rows import colours
from tests.training import HAS_DEEPSPEED, curve, recipe, weights

pytestmark = pytest.mark.slow
EVERY = {"train__save_steps": 2, "train__save_total_limit": None}
TWO = {"compute__processes": 2}


def after(step, points):
    return {at: value for at, value in points.items() if at > step}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("chat", {"lora__lora_dropout": 0.1, "train__warmup_ratio": 0.5}),
        ("chat", {"lora": False, "engine": "trl"}),
        ("chat", TWO | {"compute__strategy": "fsdp"}),
        pytest.param(
            "chat",
            TWO | {"compute__strategy": "zero2"},
            marks=pytest.mark.skipif(not HAS_DEEPSPEED, reason="no DeepSpeed"),
        ),
        ("prefer", TWO),
        ("classify", {}),
    ],
    ids=str,
)
def test_with_no_change_it_continues_its_parents_curve_exactly(ranks, tiny_model, tmp_path, kind, keys):
    data = colours(tmp_path / "rows.jsonl", kind, 12)
    parent = ranks.start(tiny_model, data, data__eval=3, **EVERY, **keys)
    data.unlink()
    fork = ranks.fork(parent, 2)
    assert curve(fork) == after(2, curve(parent)) and len(curve(fork)) == 4
    assert curve(fork, "eval_loss") == after(1, curve(parent, "eval_loss"))
    assert all(
        np.array_equal(array, weights(fork.output)[name]) for name, array in weights(parent.output).items()
    )


def test_a_finished_run_trains_longer_and_the_fork_outlives_it(ranks, tiny_model):
    rows = [{"prompt": f"Say {n}.", "completion": str(n)} for n in range(8)]
    keys = {"data__source": rows, "train__lr_scheduler_type": "constant", "train__max_steps": None}
    parent = ranks.start(tiny_model, "any", **keys)
    with pytest.raises(InputError, match="Give it more to do, such as max_steps=8"):
        parent.fork()
    fork, whole = (
        ranks.fork(parent, num_train_epochs=2),
        ranks.start(tiny_model, "any", train__num_train_epochs=2, **keys),
    )
    assert curve(fork) == after(4, curve(whole))
    lines = {trace.name: trace for trace in fork.figure().data[:3]}
    assert lines["parent"].x == (1, 2, 3, 4) and lines["smoothed"].x == (4, 5, 6, 7, 8)
    assert lines["smoothed"].y[0] == lines["parent"].y[-1]
    assert nbfinetune.compare(parent, fork).table["forked from"][fork.name] == f"{parent.name}, step 4"
    remove([RunFolder(parent.folder)])
    again = ranks.fork(fork, max_steps=9, exclude=[1])
    assert list(curve(again)) == [9] and chat(again.folder, ["Say 1."], None, 2, [[]])


def test_each_change_takes_effect(ranks, tiny_model, chats, tmp_path):
    parent = ranks.start(tiny_model, chats, **EVERY)
    before = after(2, curve(parent))
    slower = ranks.fork(parent, 2, learning_rate=1e-3)
    assert curve(slower, "learning_rate")[3] == pytest.approx(curve(parent, "learning_rate")[3] / 10)
    for changes in ({"train": {"weight_decay": 9}}, {"adam_beta1": 0.1}):
        changed = curve(ranks.fork(parent, 2, **changes))
        assert changed[3] == before[3] and changed[4] != before[4]
    assert curve(ranks.fork(parent, 2, processes=2)) == pytest.approx(before, rel=1e-4)
    other = ranks.fork(parent, data=tiny.write_chats(tmp_path / "more.jsonl", 7, seed=1), num_train_epochs=1)
    assert sorted(other.rows.line) == list(range(1, 8)) and list(curve(other)) == [7, 8, 9, 10]


def test_what_a_checkpoint_fixes_is_refused_and_leaves_nothing(ranks, tiny_model, chats, home):
    parent = ranks.train(recipe(tiny_model, chats), stop_after=2)
    for changes, message in (
        ({"lora": {"r": 4}}, "cannot change lora.r"),
        ({"optim": "sgd"}, "cannot change train.optim"),
        ({"model": "org/other"}, "cannot change model"),
        ({"step": 1}, "no checkpoint 1. Give last, best, or one of the steps 2"),
        ({"max_step": 9}, "Did you mean max_steps"),
        ({"exclude": ["the third"]}, "does not name a row"),
    ):
        with pytest.raises(InputError, match=message):
            parent.fork(**changes)
    assert [path.name for path in home.glob("runs/*")] == [parent.name]


def test_a_run_with_rewards_or_images_is_forked_exactly_too(ranks, policy, model_of):
    keys = {"data__source": parcels.rows(4), "train__max_steps": 4}
    with_images = ranks.start(model_of("idefics3"), "any", **keys, **EVERY)
    with_rewards = ranks.train(grpo.recipe(policy, train__max_steps=4, **EVERY))
    for parent, column in ((with_images, "loss"), (with_rewards, "reward")):
        assert curve(ranks.fork(parent, 2), column) == after(2, curve(parent, column))
    assert len(scoring.suspects(with_images.folder, None, None, 2, 2)["row"]) == 4
