"""Preferences and KTO, beyond their losses, which test_objectives.py compares with TRL's."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from nbfinetune import InputError
from tests import tiny
from tests.fast.reference import stock_gradients
from tests.train.test_objectives import OBJECTIVES, RATED
from tests.train.test_training import all_rows
from tests.training import curve, notes, recipe, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
LN2 = 0.693147


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Of two answers of one length, the one in small letters is preferred."""
    draw, path = random.Random(0), tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    with path.open("w") as file:
        for number in range(31):
            size = draw.randint(3, 12)
            small, capital = ("".join(draw.choices(letters, k=size)) for letters in ("abcdef", "ABCDEF"))
            print(json.dumps({"prompt": f"Word {number}?", "chosen": small, "rejected": capital}), file=file)
    return path


@pytest.mark.smoke
def test_dpo_after_an_earlier_run_raises_held_out_accuracy_and_resumes_exactly(ranks, tmp_path, chats, pairs):
    # With an untrained stop token, whose rows the first adapter then holds too.
    model, weighted = tiny.save_model(tmp_path / "model"), tiny.build_model()
    weighted.lm_head.weight.data[2] = 0
    weighted.save_pretrained(model)
    first = ranks.start(model, chats)
    settings = {"data__eval": 8, "train__max_steps": 40, "train__learning_rate": 1e-3}
    whole = ranks.start(first, pairs, **settings)
    stopped = ranks.resume(ranks.train(recipe(first, pairs, **settings), stop_after=3))
    assert curve(whole, "eval_loss")[0] == pytest.approx(LN2, abs=1e-5)  # it is its own reference
    assert curve(whole, "eval_reward_accuracy")[40] == 1
    assert curve(whole, "eval_reward_margin")[40] > 1
    assert curve(stopped) == pytest.approx(curve(whole), abs=1e-6)
    assert weights(whole.output).keys() == weights(first.output).keys()
    assert whole.evaluate(max_new_tokens=4).scores.loc["reward_accuracy", "tuned"] == 1


def test_a_full_fine_tune_keeps_its_reference_frozen(ranks, tiny_model, pairs):
    run = ranks.start(tiny_model, pairs, lora=False, data__eval=8, train__learning_rate=1e-3)
    losses = curve(run, "eval_loss")
    assert losses[0] == pytest.approx(LN2, abs=1e-5)
    assert losses[6] < 0.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__loss_type": "simple"}, r"TRL has no 'simple'\. Use one of sigmoid.*simpo or orpo"),
        ({"train__simpo_gamma": 1.0}, r"simpo_gamma: DPO has no such key"),
        ({"train__loss_type": "orpo", "train__label_smoothing": 0.1}, "ORPO has no such key"),
        ({"train__loss_type": "simpo", "train__beta": "high"}, "beta: must be a number"),
        ({"train__loss_type": "orpo", "train__nll_on_prompt": 1}, "must be true or false"),
        ({"train__loss_type": "simpo", "train__label_smoothing_factor": 0.1}, "has no label smoothing"),
        ({"train__loss_type": "simpo", "train__packing": True}, "SimPO counts its examples, not packs"),
        ({"train__loss_type": "ipo", "compute__strategy": "fsdp"}, "loss_type needs TRL's own trainer"),
        ({"train__loss_type": "simpo", "task": "chat"}, "simpo is for `task: prefer`"),
        ({"train__loss_type": "kto"}, "kto is for `task: kto`"),
        ({"train__loss_type": "simpo", "task": "kto"}, "simpo is for `task: prefer`"),
        ({"task": "kto", "train__per_device_train_batch_size": 1}, "at least 2 in each"),
    ],
)
def test_a_setting_that_would_not_count_is_refused_before_the_model_loads(
    ranks, tiny_model, pairs, settings, message
):
    if settings.get("task") == "kto":
        settings = settings | {"data__source": RATED}
    with pytest.raises(InputError, match=message):
        ranks.prepare(recipe(tiny_model, pairs, **settings))


@pytest.mark.parametrize("objective", ["simpo", "orpo", "kto"])
def test_the_other_objectives_learn_and_are_evaluated_and_merged(ranks, tiny_model, objective):
    rows, settings = OBJECTIVES[objective]
    settings = settings | {"data__source": rows, "data__eval": 6, "train__learning_rate": 3e-3}
    run = ranks.start(tiny_model, "unused", **settings, train__max_steps=12)
    losses, margins = curve(run, "eval_loss"), curve(run, "eval_reward_margin")
    assert losses[12] < losses[0] and margins[12] > margins[0] + 0.1
    assert f"objective: {objective}, with beta" in notes(run).lower()
    assert weights(run.merge())


def test_orpo_without_the_prompt_has_the_loss_of_its_paper(ranks, tiny_model, pairs):
    settings = {"train__loss_type": "orpo", "train__nll_on_prompt": False, "train__max_steps": 1}
    run = ranks.start(tiny_model, pairs, data__limit=2, **settings)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    nll = torch.tensor(
        [stock_gradients(model, [row])[0] for row in all_rows(run.folder / "data/train.arrow")]
    )
    odds = (1 / nll.expm1()).view(2, 2)
    expected = nll[::2] - 0.1 * (odds[:, 0] / odds[:, 1]).log().sigmoid().log()
    assert curve(run)[1] == pytest.approx(float(expected.mean()), abs=1e-5)
