import json
from dataclasses import replace

import pytest

from nbfinetune import InputError, Recipe
from nbfinetune.plan.decide import decide
from nbfinetune.plan.engine import choose_engine, choose_precision
from nbfinetune.plan.fast_support import fuses
from nbfinetune.plan.hardware.placement import Gpu, Placement, place
from nbfinetune.plan.hub import fetch_config, fetch_model, fetch_weights
from nbfinetune.recipe import Compute
from nbfinetune.supervisor.devices import claim_gpus

H100S = [
    Gpu(index, f"GPU-{index}", "H100", 80 << 30, free << 30, (9, 0))
    for index, free in enumerate((10, 79, 79))
]
T4 = Gpu(0, "GPU-t4", "Tesla T4", 15 << 30, 15 << 30, (7, 5))
CPU, LLAMA = Placement(1, []), {"model_type": "llama"}


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8}


def recipe(**keys):
    return Recipe(model="org/model", data="chats.jsonl", **keys)


@pytest.mark.parametrize(
    ("compute", "gpus", "ranks", "candidates"),
    [
        ({}, [], 1, []),
        ({}, H100S, 1, [0, 1, 2]),
        ({"gpus": 2}, H100S, 2, [0, 1, 2]),
        ({"gpus": [2, 0]}, H100S, 2, [2, 0]),
        ({"gpus": 0, "processes": 2}, H100S, 2, []),
        ({"processes": 2}, H100S, 2, []),
    ],
)
def test_ranks_are_placed(compute, gpus, ranks, candidates):
    placement = place(Compute(**compute), gpus)
    assert (placement.ranks, [gpu.index for gpu in placement.candidates]) == (ranks, candidates)


@pytest.mark.parametrize(
    ("asked", "gpus", "message"),
    [
        (4, H100S, "asked for 4, but this machine has 3"),
        ([3], H100S, "there is no GPU 3"),
        (1, [], "`gpus: 0`"),
    ],
)
def test_asking_for_gpus_that_are_not_there_says_what_is(asked, gpus, message):
    with pytest.raises(InputError, match=message):
        place(Compute(gpus=asked), gpus)


def test_two_runs_never_claim_one_gpu_and_the_emptiest_go_first(home):
    home.mkdir()
    assert claim_gpus(Placement(2, H100S)) == H100S[1:]
    assert claim_gpus(Placement(2, H100S)) is None
    assert claim_gpus(Placement(1, H100S)) == H100S[:1]


@pytest.mark.parametrize(
    ("train", "gpus", "precision"),
    [({}, [], "fp32"), ({}, H100S, "bf16"), ({}, [T4], "fp16"), ({"bf16": False}, H100S, "fp32")],
)
def test_precision_follows_the_hardware(train, gpus, precision):
    assert choose_precision(recipe(train=train), Placement(1, gpus))[0] == precision


def test_a_precision_that_the_hardware_lacks_is_refused():
    with pytest.raises(InputError, match="Tesla T4 has no bf16"):
        choose_precision(recipe(train={"bf16": True}), Placement(1, [T4]))


@pytest.mark.parametrize(
    ("keys", "placement", "config", "reason"),
    [
        ({}, CPU, {"model_type": "roberta"}, "looks both ways"),
        ({"lora": False}, CPU, EXPERTS, "no load-balancing loss"),
        ({"lora": {"target_modules": ["q_proj", "gate"]}}, CPU, EXPERTS, "no load-balancing loss"),
        ({"engine": "fast"}, Placement(1, [T4]), EXPERTS, "newer GPU than the Tesla T4"),
        ({"engine": "fast"}, Placement(1, [replace(T4, capability=(7, 0))]), LLAMA, "newer GPU than"),
        ({"train": {"label_smoothing_factor": 0.1}}, CPU, LLAMA, "train.label_smoothing_factor"),
        ({"train": {"loss_type": "dft"}}, CPU, LLAMA, "train.loss_type"),
        ({"train": {"neftune_noise_alpha": 5}}, CPU, LLAMA, "train.neftune_noise_alpha"),
        ({"lora": {"target_modules": ["q_proj", "lm_head"]}}, CPU, LLAMA, "an adapter on lm_head"),
        ({"lora": {"modules_to_save": ["mlp"]}}, CPU, LLAMA, "train mlp in full"),
    ],
)
def test_what_fast_cannot_do_falls_back_with_the_reason(keys, placement, config, reason):
    engine, why = choose_engine(recipe(**keys), placement, config, "chat")
    assert engine != "fast"
    assert reason in why


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "gemma3_text", "lfm2"])
def test_on_a_newer_gpu_auto_takes_fast_though_unsloth_is_installed(monkeypatch, kind):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: True)
    assert choose_engine(recipe(), Placement(1, H100S), {"model_type": kind}, "chat")[0] == "fast"


@pytest.mark.parametrize(("has_unsloth", "engine"), [(True, "unsloth"), (False, "fast")])
def test_a_t4_takes_fast_if_it_is_asked_for_or_there_is_no_unsloth(monkeypatch, has_unsloth, engine):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: has_unsloth or None)
    assert choose_engine(recipe(), Placement(1, [T4]), LLAMA, "chat")[0] == engine
    assert choose_engine(recipe(engine="fast"), Placement(1, [T4]), LLAMA, "chat")[0] == "fast"


@pytest.mark.parametrize(
    ("adapter", "reason"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, "an adapter on lm_head"),
        ({"target_modules": ".*(q_proj|lm_head)"}, "an adapter on lm_head"),
        ({"trainable_token_indices": [2]}, "has trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "has layer_replication"),
        ({"a_key_of_next_year": True}, "has a_key_of_next_year"),
        ({"use_dora": True, "a_key_of_next_year": None}, "quickest"),
    ],
)
def test_the_engine_is_chosen_by_the_adapter_that_the_run_goes_on_from(tmp_path, tiny_model, adapter, reason):
    from peft import LoraConfig

    LoraConfig(target_modules=["q_proj"], base_model_name_or_path=str(tiny_model)).save_pretrained(tmp_path)
    (path := tmp_path / "adapter_config.json").write_text(json.dumps(json.loads(path.read_text()) | adapter))
    for config in (fetch_model(str(tmp_path)).config(), fetch_config(str(tmp_path))[0]):
        engine, why = choose_engine(recipe(), CPU, config, "text")
        assert (engine == "fast") == (reason == "quickest") and reason in why
        assert choose_engine(recipe(lora=False), CPU, config, "text")[0] == "fast"  # it is merged first


def test_a_quantisation_that_stands_beside_the_text_config_is_seen(tmp_path):
    config = {"text_config": LLAMA, "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "already quantised" in choose_engine(recipe(), CPU, fetch_config(str(tmp_path))[0], "chat")[1]


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"rope_type": "newer"}},
        {"vision_config": {"depth": 1}},
        {"attention_dropout": 0.1},
        {"model_type": "gemma2"},
    ],
)
def test_what_the_fused_decoder_does_not_know_runs_its_own_layers_if_they_pass_the_check(change):
    assert fuses(LLAMA) and not fuses(LLAMA | change)
    assert choose_engine(recipe(), CPU, LLAMA | change, "chat")[0] == "fast"
    engine, why = choose_engine(recipe(), CPU, LLAMA | change, "chat", against_packing="rows leak")
    assert engine == "trl" and "rows leak" in why


def test_auto_is_fast_where_fast_can_run():
    assert choose_engine(recipe(train={"adam_beta2": 0.9}), CPU, LLAMA, "chat")[0] == "fast"


def test_unsloth_on_a_cpu_is_refused():
    with pytest.raises(InputError, match="needs a GPU"):
        choose_engine(recipe(engine="unsloth"), CPU, LLAMA, "chat")


def plan_for(model, eval_rows=10, **train):
    data = {"task": "chat", "eval_rows": eval_rows, "longest": 100}
    config = json.loads((model / "config.json").read_text())
    return decide(recipe(train=train), Placement(2, []), fetch_model(str(model)), config, data, units=100)


def test_epochs_and_ratios_become_steps(tiny_model):
    plan = plan_for(
        tiny_model,
        num_train_epochs=1.1,
        per_device_train_batch_size=5,
        warmup_ratio=0.2,
        eval_strategy="epoch",
    )
    assert (plan.global_batch, plan.max_steps, plan.warmup_steps, plan.eval_steps) == (10, 11, 3, 10)
    assert plan.max_length == 1024  # the model's limit


def test_early_stopping_without_eval_data_is_refused(tiny_model):
    with pytest.raises(InputError, match="needs eval data"):
        plan_for(tiny_model, eval_rows=0, early_stopping_patience=1)


def test_a_model_that_is_not_whole_says_what_is_missing(tmp_path):
    with pytest.raises(InputError, match="not a folder, a run or a hub id"):
        fetch_model(str(tmp_path / "missing"))
    with pytest.raises(InputError, match=r"no config\.json"):
        fetch_model(str(tmp_path))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "one", "b": "two"}}')
    (tmp_path / "one").touch()
    with pytest.raises(InputError, match=r"weights .* are missing"):
        fetch_weights("model", None, tmp_path)
