"""Evaluating a 4-bit model, or sampling from it, must leave its weights fit to train on."""

from types import SimpleNamespace

import pytest
import torch

from nbfinetune.model.loading import four_bits, load_base
from tests import tiny
from tests.fast.reference import adapted, assert_same_gradients, random_rows, stock_gradients
from tests.training import curve, notes, recipe


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its rows are whole blocks of 64 weights."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), intermediate_size=128)


@pytest.mark.smoke
@pytest.mark.parametrize("quantised", ["as it loads", "in its files"])
def test_a_forward_pass_in_eval_mode_changes_no_gradient(model, tmp_path, monkeypatch, quantised):
    # bitsandbytes repacks weights only on a CPU with AVX512-BF16. This way every CPU shows it.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    asked, plan = recipe(model, "any"), SimpleNamespace(task="chat", version=2)
    options = {"device_map": {"": "cpu"}, "quantization_config": four_bits(torch.float32)}
    if quantised == "in its files":
        load_base(model, asked, plan, **options).save_pretrained(model := tmp_path / "quantised")
        del options["quantization_config"]
    untouched, evaluated = (adapted(load_base(model, asked, plan, **options), {}) for _ in range(2))
    with torch.no_grad():
        evaluated.eval()(torch.arange(3, 40)[None])
    rows = random_rows()
    assert_same_gradients(stock_gradients(evaluated.train(), rows), stock_gradients(untouched, rows), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fast", "trl"])
def test_evaluations_and_samples_change_no_loss_of_a_qlora_run(
    ranks, tmp_path, no_mlflow, model, chats, engine
):
    common = {"engine": engine, "load_in_4bit": True}
    plain = ranks.start(model, chats, data__eval=0, **common)
    samples = {"prompts": ["hello"], "max_new_tokens": 2}
    other = tiny.write_chats(tmp_path / "other.jsonl", seed=1)
    watched = ranks.start(model, chats, data__eval=str(other), samples=samples, **common)
    assert 0 in curve(watched, "eval_loss") and "unanswered" not in notes(watched)
    assert curve(watched) == curve(plain)
    assert curve(watched, "grad_norm") == curve(plain, "grad_norm")
