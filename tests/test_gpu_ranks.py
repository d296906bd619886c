"""Two NCCL ranks against one: on two GPUs where there are two, and otherwise on one (see two_ranks/)."""

import os
import threading
from pathlib import Path

import pytest

import nbfinetune
from nbfinetune.plan.hardware import nvidia
from nbfinetune.plan.hardware.placement import visible_gpus
from tests import families, tiny
from tests.train.test_prefer import pairs  # noqa: F401
from tests.training import curve, notes, start, weights
from tests.two_ranks.sitecustomize import twice

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not visible_gpus(), reason="needs an NVIDIA GPU"),
    pytest.mark.usefixtures("no_mlflow"),
]
STEPS = {"data__eval": 5, "train__max_steps": 8, "train__learning_rate": 2e-3}
ONE = {"compute__gpus": [0], "train__gradient_accumulation_steps": 2}
TWO = {"compute__gpus": [0, 1]}
FP32, FULL = {"train__bf16": False}, {"lora": False, "train__learning_rate": 2e-4}
CASES = {
    "fast": {"engine": "fast"},
    "fast, fp32": {"engine": "fast", **FP32},
    "trl": {"engine": "trl"},
    "trl, fp32": {"engine": "trl", **FP32},
    "fsdp": {"engine": "trl", "compute__strategy": "fsdp"},
    "fsdp on fast": {"engine": "fast", "compute__strategy": "fsdp"},
    "fsdp in full, fp32": {"engine": "fast", "compute__strategy": "fsdp", **FULL, **FP32},
    "qlora on fast": {"engine": "fast", "load_in_4bit": True},
    "qlora on trl": {"engine": "trl", "load_in_4bit": True},
    "dpo": {"engine": "trl", "train__learning_rate": 2e-4},
    "dpo on fast": {"engine": "fast", "train__learning_rate": 2e-4},
    "dpo on fsdp, fp32": {
        "engine": "fast",
        "compute__strategy": "fsdp",
        "train__learning_rate": 2e-4,
        **FP32,
    },
    "qwen3_5_moe": {"engine": "fast"},
    "gpt_oss": {"engine": "fast", "compute__strategy": "fsdp"},
}


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("two_ranks")), prepend=os.pathsep)
    if len(visible_gpus()) == 1:
        monkeypatch.setenv("ONE_GPU_AS_TWO", "1")
        monkeypatch.setattr(nvidia, "visible_devices", twice(nvidia.visible_devices))


@pytest.fixture
def model(tmp_path):
    return tiny.save_model(tmp_path / "model", hidden_size=128, intermediate_size=256, initializer_range=0.05)


def assert_same_curves(two, one, tolerance, columns=("tokens", "loss", "eval_loss")):
    for column in columns:
        ours, theirs = curve(two, column), curve(one, column)
        print(column, "differs by", max(abs(ours[step] / loss - 1) for step, loss in theirs.items()))
        assert ours == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_that_are_stopped_and_resumed_match_one(tmp_path, model, chats, pairs, case):  # noqa: F811
    model = families.save(case, tmp_path / "family") if case in families.FAMILIES else model
    data, settings = pairs if "dpo" in case else chats, STEPS | CASES[case]
    one = start(
        model, data, **settings | ONE | {"compute__strategy": "ddp", "engine": settings.get("engine", "trl")}
    )
    two = start(model, data, "stopped", **settings | TWO).wait()
    assert two.status == "stopped" and max(curve(two)) <= 3
    two.resume().wait()
    assert ("Sharded over 2" if "compute__strategy" in settings else "All 2 ranks ended with") in notes(two)
    assert f"Engine: {settings.get('engine', 'trl')}" in notes(two)
    assert_same_curves(two, one.wait(), 1e-4 if "fp32" in case else 0.01)
    assert curve(two, "eval_loss")[8] < curve(two, "eval_loss")[0]
    assert weights(two.output).keys() == weights(one.output).keys()


def test_in_bf16_fast_on_two_ranks_differs_from_one_only_by_how_the_step_is_cut(model, chats):
    """Each micro-batch's gradient is rounded to bf16. With the same ones, the losses are the same."""
    one, two = start(model, chats, "halved", **STEPS | ONE), start(model, chats, **STEPS | TWO)
    assert "without its GPU kernels" not in notes(two.wait())
    assert_same_curves(two, one.wait(), 1e-6)


def test_a_function_on_two_ranks_that_is_stopped_and_resumed_matches_one(model):
    folder = str(model)

    def train():
        import torch
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        from transformers.trainer_utils import get_last_checkpoint

        rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(640).view(32, 20) * 7 % 250]
        output, batch = nbfinetune.output_dir(), 4 // nbfinetune.world_size()
        settings = TrainingArguments(
            output, max_steps=8, learning_rate=1e-3, logging_steps=1, per_device_train_batch_size=batch
        )
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(folder), settings, train_dataset=rows)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
        backend = torch.distributed.get_backend() if torch.distributed.is_initialized() else None
        return backend, sum(float(weight.detach().abs().sum()) for weight in trainer.model.parameters())

    one = nbfinetune.distributed(train, gpus=[0])
    two = nbfinetune.distributed(train, gpus=[0, 1], name="stopped")
    (beside := threading.Thread(target=one.distributed)).start()
    with pytest.raises(nbfinetune.RunError, match="stopped"):
        two.distributed()
    assert max(curve(two.run)) == 3
    first, second = two.run.resume().results()
    beside.join()
    assert first == second == ("nccl", pytest.approx(one.run.results()[0][1], rel=1e-5))
    assert_same_curves(two.run, one.run, 1e-3, ["loss"])
