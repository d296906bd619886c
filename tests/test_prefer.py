"""`task: prefer` on CPU ranks, against a plain TRL script."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import nbfinetune
from nbfinetune import InputError
from nbfinetune.compat import trl_loss_runs_on
from tests import tiny
from tests.training import curve, recipe, start, wait_for_step, weights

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


def plain_trl(model, examples, steps, batch, **settings):
    """The log of TRL's own trainer, given the texts of the preview."""
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from trl import DPOConfig, DPOTrainer

    rows = [
        {
            "prompt": example["text"][: example["spans"][0][0]],
            "chosen": example["trained"][0],
            "rejected": example["rejected"]["trained"][0],
        }
        for example in examples
    ]
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    set_seed(42)
    adapted = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    settings |= {"train_sampling_strategy": "sequential", "logging_steps": 1, "max_length": None}
    arguments = DPOConfig(max_steps=steps, per_device_train_batch_size=batch, **settings)
    tokenizer = AutoTokenizer.from_pretrained(model)
    trainer = DPOTrainer(adapted, None, arguments, None, Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.skipif(not trl_loss_runs_on("cpu"), reason="this TRL's own DPO needs a GPU")
def test_two_ranks_with_uneven_batches_get_the_losses_of_a_plain_trl_script(tmp_path, tiny_model, pairs):
    # 13 pairs in steps of 8: in the second, one rank has two passes and the other one.
    settings = {"data__limit": 13, "train__max_steps": 5, "train__train_sampling_strategy": "sequential"}
    settings |= {"train__gradient_accumulation_steps": 2, "compute__processes": 2, "train__beta": 0.3}
    given = recipe(tiny_model, pairs, **settings, train__learning_rate=1e-3)
    run, shown = nbfinetune.finetune(given), nbfinetune.preview(given, limit=None)
    log = plain_trl(tiny_model, shown.examples, 5, 8, learning_rate=1e-3, beta=0.3, output_dir=tmp_path)
    run.wait()
    names = {"loss": "loss", "reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    for ours, theirs in names.items():
        assert curve(run, ours) == pytest.approx({entry["step"]: entry[theirs] for entry in log}, abs=1e-4)


@pytest.mark.smoke
def test_dpo_after_an_earlier_run_raises_held_out_accuracy_and_resumes_exactly(tmp_path, chats, pairs):
    # With an untrained stop token, whose rows the first adapter then holds too.
    model, weighted = tiny.save_model(tmp_path / "model"), tiny.build_model()
    weighted.lm_head.weight.data[2] = 0
    weighted.save_pretrained(model)
    first = start(model, chats, "first")
    settings = {"data__eval": 8, "train__max_steps": 40, "train__learning_rate": 1e-3}
    whole, stopped = start(first, pairs, **settings), start(first, pairs, **settings)
    wait_for_step(stopped, 1)
    stopped.stop()
    assert max(curve(stopped)) < 40
    stopped.resume().wait()
    assert curve(whole.wait(), "eval_loss")[0] == pytest.approx(LN2, abs=1e-5)  # it is its own reference
    assert curve(whole, "eval_reward_accuracy")[40] == 1
    assert curve(whole, "eval_reward_margin")[40] > 1
    assert curve(stopped) == pytest.approx(curve(whole), abs=1e-6)
    assert weights(whole.output).keys() == weights(first.output).keys()
    assert whole.evaluate(max_new_tokens=4).scores.loc["reward_accuracy", "tuned"] == 1


def test_a_full_fine_tune_keeps_its_reference_frozen(tiny_model, pairs):
    run = start(tiny_model, pairs, lora=False, data__eval=8, train__learning_rate=1e-3).wait()
    losses = curve(run, "eval_loss")
    assert losses[0] == pytest.approx(LN2, abs=1e-5)
    assert losses[6] < 0.6


def test_a_loss_that_trl_lacks_is_refused_before_the_model_loads(tiny_model, pairs):
    with pytest.raises(InputError, match=r"TRL has no 'simpo'\. Use one of sigmoid"):
        start(tiny_model, pairs, train__loss_type="simpo").wait()
