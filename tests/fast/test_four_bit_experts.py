"""`load_in_4bit` covers a mixture's experts, and trains as on their unpacked weights."""

import copy
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

from nbfinetune.inference.teacher import load_frozen
from nbfinetune.model import four_bit_experts, mxfp4_experts
from nbfinetune.model.loading import four_bits, load_base
from nbfinetune.model.lora_targets import Targets
from nbfinetune.model.served import placement
from nbfinetune.recipe import Lora
from nbfinetune.train.device import Device
from tests import families, tiny
from tests.fast.reference import adapted, assert_same_gradients, random_rows, stock_gradients
from tests.fast.step import Step
from tests.training import curve, notes, recipe

MIXTURES = ["qwen3_moe", "qwen3_5_moe", "gemma4_moe", "gpt_oss", "nemotron_h", "mixtral"]
DEVICE = Device.named("cuda" if torch.cuda.is_available() else "cpu")


def saved(family, folder):
    if family != "gpt_oss":  # whose published files are in MXFP4
        return families.save(family, folder)
    families.build(family).save_pretrained(tiny.save_model(folder))
    return folder


def loaded(folder, dtype=torch.float32, **options):
    plan, place = SimpleNamespace(task="chat", version=2), {"": DEVICE.torch_device}
    return load_base(folder, recipe(folder, "any"), plan, device_map=place, dtype=dtype, **options)


def packed_and_unpacked(folder):
    """The second is an ordinary model with the first one's rounded weights."""
    packed, whole = loaded(folder, quantization_config=four_bits(torch.float32, experts=True)), loaded(folder)
    for name, weight in whole.named_parameters():
        path, _, leaf = name.rpartition(".")
        if weight.ndim == 3 and "experts" in name:
            rounded = packed.get_submodule(path).packed_stacks[leaf].unpacked()
            assert 0.05 < (rounded - weight).norm() / weight.norm() < 0.12  # NF4 is off by about 9%
            weight.data = rounded
        elif state := getattr(own := packed.get_parameter(name), "quant_state", None):
            weight.data = dequantize_4bit(own.data, state)
    return packed, whole


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("family", "targets"), [*((family, "all-linear") for family in MIXTURES), ("mixtral", "q_proj")]
)
def test_the_gradients_and_the_adapters_names_are_those_on_the_unpacked_weights(
    family, targets, tmp_path, monkeypatch
):
    monkeypatch.setattr(four_bit_experts, "_BLOCKS_AT_ONCE", 100)
    packed, whole = packed_and_unpacked(saved(family, tmp_path))
    packed, whole = (
        adapted(model, asdict(Targets.of(model, Lora(target_modules=[targets])))) for model in (packed, whole)
    )
    for name, weight in whole.named_parameters():
        if weight.requires_grad or weight.ndim == 1:
            packed.get_parameter(name).data.copy_(weight)
    shapes = [{k: v.shape for k, v in get_peft_model_state_dict(one).items()} for one in (packed, whole)]
    assert shapes[0] == shapes[1]
    rows = random_rows()
    expected, step = stock_gradients(whole, rows), Step(packed, device=DEVICE, stock=True)
    assert_same_gradients(step.run(rows, [[2], [3, 0, 1]], 1), expected, 1e-5)
    step.decoder.release()  # now PEFT applies the adapter in its own way
    packed.zero_grad()
    assert_same_gradients(stock_gradients(packed, rows), expected, 1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_in_mxfp4_stay_packed_and_lose_nothing(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(mxfp4_experts, "_BLOCKS_AT_ONCE", 100)
    folder = families.save("gpt_oss", tmp_path)
    packed, whole = loaded(folder, dtype, quantization_config=four_bits(dtype, experts=True)), loaded(folder)
    for name, weight in whole.named_parameters():
        path, _, leaf = name.rpartition(".")
        if weight.ndim == 3:
            assert torch.equal(packed.get_submodule(path).packed_stacks[leaf].unpacked(), weight.to(dtype))
            assert packed.get_parameter(name).untyped_storage().nbytes() == dtype.itemsize
        elif "experts" in name:
            assert torch.equal(packed.get_parameter(name), weight.to(dtype))


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unpacked_experts_have_the_precision_that_was_asked_for_and_are_saved(tmp_path, dtype):
    folder = families.save("gpt_oss", tmp_path)
    teacher = load_frozen(
        folder, None, SimpleNamespace(trust_remote_code=False, load_in_4bit=False), dtype=dtype
    )
    for model in (teacher, loaded(folder, dtype)):
        assert {weight.dtype for weight in model.parameters() if weight.ndim == 3} == {dtype}
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved" / "model.safetensors").keys() == model.state_dict().keys()


@pytest.mark.slow
def test_a_run_on_mxfp4_files_in_4_bits_follows_one_in_32_and_merges(
    ranks, tmp_path, no_mlflow, chats, capsys
):
    base, common = families.save("gpt_oss", tmp_path / "base"), {"train__max_steps": 4, "data__eval": 4}
    whole, packed = (ranks.start(base, chats, load_in_4bit=bits, **common) for bits in (False, True))
    assert curve(packed) == pytest.approx(curve(whole), rel=0.02) and curve(packed) != curve(whole)
    assert (packed.merge() / "model.safetensors").is_file() and "Drift on 4" in capsys.readouterr().err


def test_4_bits_take_the_type_that_a_gpu_loads_in(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: False)
    assert four_bits(placement(None)["dtype"]).bnb_4bit_compute_dtype == torch.float16


def test_no_whole_stack_stays_in_memory_or_is_kept_for_the_backward_pass(tmp_path):
    def trainable(experts):
        model = loaded(folder, quantization_config=four_bits(torch.float32, experts))
        return adapted(model, asdict(Targets.of(model, Lora())))

    folder = saved("mixtral", tmp_path)
    model = trainable(experts=True)
    stacks = [weight for weight in model.parameters() if weight.ndim == 3]
    assert [weight.untyped_storage().nbytes() for weight in stacks] == [4] * 4
    own, shared = (
        [each.packed_stacks for each in one.modules() if "packed_stacks" in vars(each)]
        for one in (model, copy.deepcopy(model))
    )
    assert own == shared
    packed, whole = (
        Step(one, device=DEVICE, stock=True).decoder.measure() for one in (model, trainable(experts=False))
    )
    assert packed["kept"] <= whole["kept"] and packed["kept_fixed"] == whole["kept_fixed"]
    assert packed["scratch"] == whole["scratch"] + 4 * max(weight.numel() for weight in stacks)


@pytest.mark.slow
def test_a_run_samples_resumes_on_two_ranks_and_merges_into_the_16_bit_model(
    ranks, tmp_path, no_mlflow, chats
):
    base = saved("qwen3_moe", tmp_path / "base")
    common = {"load_in_4bit": True, "data__eval": 4, "train__max_steps": 4, "train__learning_rate": 1e-3}
    samples = {"prompts": ["hello"], "max_new_tokens": 2}
    one = ranks.start(base, chats, samples=samples, train__per_device_train_batch_size=4, **common)
    two = ranks.resume(ranks.train(recipe(base, chats, compute__processes=2, **common), stop_after=2))
    assert "Engine: fast" in notes(one) and "unanswered" not in notes(one)
    assert curve(two) == pytest.approx(curve(one), abs=1e-4)
    linears_only = ranks.start(base, chats, engine="trl", **common | {"train__max_steps": 1})
    assert 1e-4 < abs(curve(linears_only, "eval_loss")[0] - curve(one, "eval_loss")[0]) < 0.1

    ids, tuned = torch.arange(3, 60)[None], PeftModel.from_pretrained(families.load(base), two.output)
    merged = families.load(two.merge())
    torch.testing.assert_close(merged(ids).logits, tuned(ids).logits, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_grpo_samples_from_packed_experts_and_a_teacher_is_packed_alike(
    ranks, tmp_path, no_mlflow, monkeypatch
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # see test_four_bits.py
    base, rows = saved("qwen3_moe", tmp_path / "base"), [{"prompt": f"Count to {n}."} for n in range(4)]
    limits = {"train__max_steps": 2, "train__max_completion_length": 4, "train__num_generations": 2}
    run = ranks.start(base, "unused", data__source=rows, teacher=base, load_in_4bit=True, **limits)
    assert "Engine: fast" in notes(run)
    assert curve(run, "teacher_kl")[1] == pytest.approx(0, abs=1e-5)
