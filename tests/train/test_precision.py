"""16-bit training as a GPU does it, forced on a CPU: autocast, fp32 master weights and loss scaling."""

from functools import partial

import pytest
import torch

from tests import families
from tests.train.test_objectives import OBJECTIVES
from tests.training import curve, notes, recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]


@pytest.mark.parametrize(
    ("precision", "engine", "strategy", "objective", "lora", "family"),
    [
        ("bf16", "fast", "ddp", "chat", False, None),
        ("bf16", "fast", "ddp", "kto", True, None),
        ("bf16", "fast", "ddp", "classify", True, None),
        ("bf16", "fast", "ddp", "chat", True, "qwen3_5_moe"),
        ("bf16", "fast", "ddp", "orpo", True, "gpt_oss"),
        ("bf16", "fast", "ddp", "chat", False, "gemma4"),
        ("bf16", "fast", "fsdp", "dpo", False, None),
        ("bf16", "fast", "fsdp", "chat", True, "gemma3"),
        ("bf16", "trl", "ddp", "dpo", True, None),
        ("fp16", "fast", "ddp", "chat", True, None),
        ("fp16", "fast", "ddp", "dpo", False, None),
        ("fp16", "fast", "ddp", "chat", True, "qwen3_5"),
        ("fp16", "fast", "fsdp", "chat", True, None),
        ("fp16", "trl", "ddp", "chat", True, None),
        ("fp16", "trl", "fsdp", "simpo", True, None),
    ],
)
def test_a_resumed_run_in_16_bits_stays_near_one_in_32(
    ranks, tmp_path, tiny_model, monkeypatch, precision, engine, strategy, objective, lora, family
):
    model = families.save(family, tmp_path / "base") if family else tiny_model
    rows, settings = OBJECTIVES[objective]
    settings = settings | {"data__source": rows, "engine": engine, "lora": lora, "train__max_steps": 3}
    settings |= {"train__learning_rate": 1e-3 if lora else 1e-4, "train__per_device_train_batch_size": 4}
    exact = ranks.start(model, "unused", **settings)
    monkeypatch.setattr("nbfinetune.plan.decide.choose_precision", lambda *_: (precision, "the test says so"))
    # With so few tokens in a step, the usual first scale overflows, and that step is skipped.
    monkeypatch.setattr("torch.amp.GradScaler", partial(torch.amp.GradScaler, init_scale=512))
    if strategy == "fsdp":
        settings |= {
            "compute__processes": 2,
            "compute__strategy": "fsdp",
            "train__per_device_train_batch_size": 2,
        }
    run = ranks.resume(ranks.train(recipe(model, "unused", **settings), stop_after=1))
    assert f"Precision: {precision}" in notes(run) and f"Engine: {engine}" in notes(run)
    assert curve(run) == pytest.approx(curve(exact), abs=0.05)
    assert curve(run, "grad_norm")[1] == pytest.approx(
        curve(exact, "grad_norm")[1], rel=0.3
    )  # rounding can change a token's experts
