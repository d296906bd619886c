"""Which strategy a recipe gets, and which it is refused."""

import json

import pytest

from nbfinetune import InputError, Recipe
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.plan.engine import choose_engine
from nbfinetune.plan.hardware.placement import Gpu, Placement
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.strategy import asked_strategy, choose_strategy
from tests import tiny

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
MIXTRAL = LLAMA_8B | {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8}
STAGE_3 = {"zero_optimization": {"stage": 3}}


def recipe(**keys):
    return Recipe(model="org/model", data="chats.jsonl", **keys)


def h100s(count):
    return Placement(count, [Gpu(n, f"GPU-{n}", "H100", 80 << 30, 1 << 30, (9, 0)) for n in range(count)])


@pytest.mark.parametrize(
    ("config", "keys", "gpus", "strategy", "reason"),
    [
        (LLAMA_8B, {}, 8, "ddp", "about 15 GiB, and a rank has 80"),
        (LLAMA_8B, {"compute": {"max_memory": 16}}, 8, "fsdp", "a rank has 16"),
        (LLAMA_8B, {"lora": False}, 8, "fsdp", "about 135 GiB"),
        (LLAMA_8B, {"lora": False}, 1, "ddp", "one rank"),
        (LLAMA_8B, {"lora": False, "engine": "fast"}, 8, "fsdp", "about 135 GiB"),
        (LLAMA_8B, {"lora": False, "train": {"optim": "adamw_8bit"}}, 8, "ddp", "train.optim"),
        (MIXTRAL, {}, 8, "fsdp", "about 87 GiB"),
        (MIXTRAL, {"load_in_4bit": True}, 8, "ddp", "about 26.1 GiB"),
        (MIXTRAL, {"compute": {"strategy": "ddp"}}, 8, "ddp", "asks for it"),
    ],
)
def test_auto_shards_a_model_that_does_not_fit_one_gpu(config, keys, gpus, strategy, reason):
    chosen, why = choose_strategy(recipe(**keys), h100s(gpus), config, "chat", "bf16")
    assert chosen == strategy
    assert reason in why


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_models_size_is_told_from_its_config(family):
    model = tiny.build_model(family)
    assert Shape.of(model.config.to_dict()).parameters == pytest.approx(model.num_parameters(), rel=0.01)


@pytest.mark.parametrize("task", ["chat", "classify", "prefer", "kto"])
def test_a_sharded_model_is_trained_by_fast_or_else_by_trl(task):
    assert choose_engine(recipe(), h100s(2), LLAMA_8B, task, "fsdp")[0] == "fast"
    engine, why = choose_engine(recipe(lora=False), h100s(2), MIXTRAL, task, "fsdp")
    assert engine == "trl" and "keeps the whole model on each rank" in why


def test_a_deepspeed_file_is_copied_into_the_recipe_and_sets_the_stage(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(STAGE_3))
    compute = recipe(compute={"deepspeed": tmp_path / "ds.json"}).compute
    assert compute.model_dump(mode="json", exclude_unset=True) == {"deepspeed": STAGE_3}
    assert asked_strategy(compute) == "zero3"


@pytest.mark.parametrize(
    ("compute", "keys", "message"),
    [
        ({"strategy": "fsdp", "offload": True}, {}, "fsdp does not offload"),
        ({"strategy": "fsdp"}, {"load_in_4bit": True}, "quantised weights"),
        ({"strategy": "fsdp"}, {"task": "prefer", "train": {"loss_type": "ipo"}}, "needs TRL's own trainer"),
        ({"offload": True}, {"train": {"optim": "adamw_8bit"}}, "zero3 cannot be used: train.optim"),
        ({"strategy": "zero2", "deepspeed": STAGE_3}, {}, "asks for zero3"),
        ({"deepspeed": "missing.json"}, {}, "compute.deepspeed: cannot read missing.json"),
        ({"deepspeed": {"zero_optimization": {"stage": 1}}}, {}, "stage must be 2 or 3"),
        ({"deepspeed": STAGE_3 | {"scheduler": {}}}, {}, "`scheduler` cannot be set"),
        ({"deepspeed": STAGE_3 | {"optimizer": {"type": "Lamb"}}}, {}, "`optimizer` can only be AdamW"),
        ({"deepspeed": STAGE_3 | {"gradient_clipping": 5}}, {}, "gradient_clipping is 5, but"),
        ({"deepspeed": STAGE_3 | {"bf16": {"enabled": True}}}, {}, "bf16.enabled is True, but"),
    ],
)
def test_what_a_strategy_cannot_honour_is_refused_before_launch(compute, keys, message):
    with pytest.raises(InputError, match=message):
        check_before_launch(recipe(compute=compute | {"gpus": 0}, **keys))
