"""Merging real runs: their checkpoints, their precision, their cards."""

import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from nbfinetune import InputError
from nbfinetune.model.loading import four_bits
from tests import tiny
from tests.fast.reference import stock_gradients
from tests.train.test_training import all_rows
from tests.training import cli, curve, start, wait_until, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]


def eval_loss(folder, run):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return stock_gradients(model, all_rows(run.folder / "data" / "eval.arrow"))[0]


def test_any_checkpoint_merges_to_the_eval_loss_that_it_had(tmp_path, run):
    losses = {step: loss for step, loss in curve(run, "eval_loss").items() if step}
    assert cli("merge", "count", "--checkpoint", 20, "--output", tmp_path / "early").returncode == 0
    assert eval_loss(tmp_path / "early", run) == pytest.approx(losses[20], abs=1e-4)
    assert eval_loss(run.merge(checkpoint="best"), run) == pytest.approx(min(losses.values()), abs=1e-4)
    with pytest.raises(InputError, match=r"no checkpoint 7\. Give last, best, or one of the steps 20, 40"):
        run.merge(checkpoint=7)


def test_a_killed_merge_leaves_no_folder_and_the_next_has_a_card_that_can_travel(run, chats):
    from huggingface_hub import ModelCard

    exports = run.folder / "exports"
    with subprocess.Popen([sys.executable, "-m", "nbfinetune", "merge", "count"]) as merging:
        wait_until(lambda: list(exports.glob(".merged.*")))
        psutil.Process(merging.pid).children()[0].kill()
    assert merging.returncode == 1
    assert not (exports / "merged").exists()
    card = ModelCard.load(run.merge() / "README.md")
    assert not list(exports.glob(".merged.*"))
    assert card.data.pipeline_tag == "text-generation"
    for fact in ("Data fingerprint", "max_steps: 80", "eval_loss", "transformers 5.", "chats.jsonl"):
        assert fact in card.text
    assert str(chats.parent) not in card.text
    assert "a-private-setting" not in card.text


@pytest.mark.cold
def test_a_full_fine_tune_of_a_16_bit_base_is_merged_in_16_bits_and_served_unregistered(tmp_path, home):
    base = tiny.save_model(tmp_path / "base")
    tiny.build_model(tie_word_embeddings=True).bfloat16().save_pretrained(base)
    (texts := tmp_path / "texts.txt").write_text("one two three\n" * 8)
    run = start(base, texts, lora=False, train__max_steps=30, data__sample_by="line")
    assert AutoModelForCausalLM.from_pretrained(run.merge()).dtype == torch.bfloat16
    exact = weights(run.merge(dtype="fp32"))
    torch.testing.assert_close(exact, weights(run.output), atol=0, rtol=0)
    with run.serve() as server:
        assert server.predict({"prompt": "one t"})[0]["choices"][0]["text"] == "wo three"
    assert not (home / "mlflow.db").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.merge(run.folder), "already exists"),
        (lambda run: run.merge(dtype="int4"), "dtype is bf16, fp16 or fp32"),
        (lambda run: run.merge(checkpoint="first"), "checkpoint is a step"),
        (lambda run: run.evaluate(limit=0), "limit must be a whole number"),
        (lambda run: run.evaluate(metric="bleu"), "metric is a function"),
        (lambda run: run.serve("counter"), "like models:/name/1"),
        (lambda run: run.push("a/b/c"), "owner/name"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(run, call, message):
    with pytest.raises(InputError, match=message):
        call(run)
    assert not (run.folder / "exports").exists()


@pytest.mark.smoke
def test_a_base_whose_files_are_quantised_merges_into_plain_weights(tmp_path, chats):
    base = tiny.save_model(tmp_path / "base", intermediate_size=128)
    options = {"quantization_config": four_bits(torch.float32), "device_map": {"": "cpu"}}
    AutoModelForCausalLM.from_pretrained(base, **options).save_pretrained(tmp_path / "quantised")
    shutil.copytree(tmp_path / "quantised", base, dirs_exist_ok=True)
    run = start(base, chats, data__eval=4)
    assert "quantization_config" not in (run.merge() / "config.json").read_text()
    assert eval_loss(run.merge(), run) == pytest.approx(curve(run, "eval_loss")[6], abs=0.02)
