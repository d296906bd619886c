import json
import runpy
from pathlib import Path

import pytest

from nbfinetune import InputError, Recipe, estimate
from nbfinetune.api.estimate import estimate_with
from nbfinetune.plan.fit import Machine, fit_of
from nbfinetune.plan.hardware.placement import Gpu
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.memory.tokens import Tokens
from nbfinetune.plan.memory.usage import GIB, Setting, autograd_layer_bytes, fast_layer_bytes, memory_of
from nbfinetune.recipe.load import load_recipe
from tests import tiny
from tests.training import cli, recipe

WORKLOAD = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "workload.py"))


def config_of(size):
    return dict(WORKLOAD["SHAPES"][size])


def machine(*gpus_gib, host=200, disk=2000):
    gpus = [Gpu(n, "", "GPU", size * GIB, size * GIB, (9, 0)) for n, size in enumerate(gpus_gib)]
    return Machine(gpus, int(host * GIB), int(disk * GIB))


@pytest.fixture
def on(tmp_path):
    def estimate_on(where, size, changes=None, **keys):
        (tmp_path / "config.json").write_text(json.dumps(config_of(size)))
        return estimate_with(load_recipe({"model": tmp_path, "data": "unread", **keys}, changes), None, where)

    return estimate_on


TRL = {"engine": "trl", "train.gradient_checkpointing": True}
QLORA, FULL = {"load_in_4bit": True}, {"lora": False}


def estimated_gib(size, changes, engine="fast", batch=2, checkpointing=False):
    """On the benchmark's heaviest step."""
    lengths = [len(row["input_ids"]) for row in WORKLOAD["examples"]()]
    step = max(sum(lengths[n : n + 8]) for n in range(0, len(lengths), 8))
    train = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch}
    tokens = Tokens(step, batch * max(lengths), max(lengths), 0.75)
    given = load_recipe({"model": size, "data": "rows", "train": train}, changes)
    decided = "chat", engine, "ddp", "bf16", 1, True, checkpointing
    return memory_of(Setting(given, Shape.of(config_of(size)), tokens, *decided), 139 * GIB).peak / GIB


@pytest.mark.parametrize(
    ("measured", "size", "changes"),
    [
        (11.62, "1b", {}),
        (10.32, "1b", QLORA),
        (32.24, "1b", FULL),
        (3.48, "1b", TRL),
        (20.56, "3b", QLORA),
        (60.24, "3b", FULL | {"train.optim": "adamw_8bit"}),
        (45.32, "8b", {}),
        (35.81, "8b", QLORA),
    ],
)
def test_the_estimate_is_within_a_tenth_of_gpu_peaks_that_it_was_not_fitted_to(measured, size, changes):
    found = estimated_gib(size, changes, changes.get("engine", "fast"), checkpointing=changes is TRL)
    assert found == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("measured", "engine", "batch", "checkpointing", "changes"),
    [
        (24.4, "fast", 2, False, {}),
        (7.4, "fast", 2, False, {"compute.max_memory": "8GiB"}),
        (40.4, "trl", 4, False, {}),
        (22.9, "unsloth", 8, False, {}),
        (7.2, "unsloth", 8, True, {}),
        (6.8, "unsloth", 2, True, {}),
        (3.4, "unsloth", 8, True, QLORA),
    ],
)
def test_and_of_those_that_it_was_made_with(measured, engine, batch, checkpointing, changes):
    assert estimated_gib("3b", changes, engine, batch, checkpointing) == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measured", "size", "work", "changes"),
    [
        (45.39, "qwen3.5-4b", "sft", {}),
        (33.10, "qwen3.5-4b", "sft", {"compute.max_memory": "41.95GiB"}),
        (26.31, "qwen3-30b-12-layers", "sft", {}),
        (35.17, "gemma3-4b", "sft", {}),
        (49.68, "gemma4-e4b", "sft", {}),
        (62.97, "gpt-oss-20b", "sft", {}),
        (11.84, "lfm2.5-1.2b", "sft", {}),
        (24.46, "3b", "sft", {}),
        (19.89, "3b", "sft", {"compute.max_memory": "23.04GiB"}),
        (29.72, "3b", "sft", {"train.fp8": True}),
        (45.36, "8b", "sft", {}),
        (37.84, "8b", "sft", {"compute.max_memory": "43.84GiB"}),
        (58.37, "8b", "sft", {"train.fp8": True}),
        (21.22, "3b", "dpo", {}),
        (40.07, "3b", "16k", {}),
        (21.70, "8b", "100k", {"compute.max_memory": "23GiB", "load_in_4bit": True}),
    ],
)
def test_and_of_the_speed_benchmarks_whole_runs(measured, size, work, changes):
    assert benchmark_estimate(size, work, changes) == pytest.approx(measured, rel=0.1)


def benchmark_estimate(size, work, changes):
    lengths, pairs = list(map(WORKLOAD["tokens_in"], WORKLOAD["examples"](work))), work == "dpo"
    data = {"task": "prefer" if pairs else "text", "lengths": lengths, "longest": max(lengths) // (1 + pairs)}
    data |= {"train_rows": len(lengths), "eval_rows": 0, "tokens": sum(lengths)}
    data["trained_tokens"] = sum(lengths) * 3 // 4
    train = {
        "max_steps": 30 if size in ("3b", "8b") and work == "sft" else 20,
        "per_device_train_batch_size": {"sft": 8, "dpo": 4}.get(work, 1),
        "gradient_accumulation_steps": 1,
        "train_sampling_strategy": "sequential",
    }
    lora = {"r": 16, "target_modules": WORKLOAD["targets"](size)}
    given = load_recipe({"model": size, "data": "rows", "lora": lora, "train": train}, changes)
    return fit_of(given, WORKLOAD["config_of"](size).to_dict(), data, machine(139)).memory.peak / GIB


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma2"])
@pytest.mark.parametrize("lora", [{"r": 4}, {"target_modules": ["o_proj"], "use_dora": True}])
def test_the_parameters_are_those_that_peft_counts(family, lora):
    from peft import LoraConfig, get_peft_model

    from nbfinetune.model.loading import lora_settings

    model, given = tiny.build_model(family, head_dim=16), Recipe(model="any", data="any", lora=lora)
    shape = Shape.of(model.config.to_dict())
    assert shape.parameters == pytest.approx(model.num_parameters(), rel=0.01)
    adapted = get_peft_model(model, LoraConfig(**lora_settings(given.lora)))
    assert shape.trainable(given) == adapted.get_nb_trainable_parameters()[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("lora", [{}, False])
def test_a_layer_keeps_of_a_token_what_the_estimate_says(precision, lora):
    import torch
    from peft import LoraConfig, get_peft_model

    from nbfinetune.model.loading import DTYPES, lora_settings, trainables_in_fp32
    from tests.fast.step import Step

    given, dtype = Recipe(model="any", data="any", lora=lora), DTYPES[precision]

    def build(layers):
        model = tiny.build_model(hidden_size=512, intermediate_size=1536, num_hidden_layers=layers)
        if given.lora:
            model = trainables_in_fp32(
                get_peft_model(model.to(dtype), LoraConfig(**lora_settings(given.lora)))
            )
        return model.train()

    def kept(model, rows):
        storages, mask = {}, torch.ones(rows, 16, dtype=torch.long)
        mask[0, -1] = 0

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):  # noqa: SIM117
            with torch.autocast("cpu", dtype, enabled=precision == "bf16"):
                model(input_ids=mask, attention_mask=mask, use_cache=False)
        return sum(storages.values())

    two, three = build(2), build(3)
    shape = Shape.of(two.config.to_dict())
    setting = Setting(given, shape, Tokens(16, 16, 16), "chat", "trl", "ddp", precision, 1, False, False)
    by_autograd = (kept(three, 2) - kept(three, 1) - kept(two, 2) + kept(two, 1)) / 16
    assert autograd_layer_bytes(setting) == pytest.approx(by_autograd, rel=0.05)
    (fused := Step(two, dtype=dtype).decoder).take_adapters()
    assert fast_layer_bytes(setting) == pytest.approx(fused.measure()["kept"], rel=0.05)


@pytest.mark.parametrize(
    ("where", "size", "keys", "change"),
    [
        (machine(12), "8b", {}, {"load_in_4bit": True}),
        (machine(80), "8b", {"lora": False}, {"lora": True}),
        (machine(48), "3b", {"lora": False}, {"train.optim": "adamw_8bit"}),
        (machine(*[80] * 4), "8b", {"lora": False}, {"compute.gpus": 3, "compute.strategy": "fsdp"}),
        (
            machine(24),
            "3b",
            {"engine": "trl", "train": {"gradient_checkpointing": False}},
            {"train.gradient_checkpointing": True},
        ),
        (machine(24), "3b", {"compute": {"max_memory": 4}}, {"compute.max_memory": None}),
        (machine(80, disk=35), "1b", {"lora": False}, {"train.save_total_limit": 1}),
        (machine(host=5), "1b", {}, {"load_in_4bit": True}),
    ],
)
def test_what_does_not_fit_comes_with_the_smallest_change_that_does(on, where, size, keys, change):
    found = on(where, size, **keys)
    assert (found.fits, found.change) == (False, change)
    assert on(where, size, change, **keys).fits is True
    assert f"It would with {next(iter(change))}: " in repr(found)


def test_what_no_change_helps_and_what_cannot_be_seen_from_here_say_so(on):
    assert "choose a smaller model" in repr(on(machine(4), "8b"))
    assert "Free some space" in repr(on(machine(80, disk=0.01), "1b"))
    on_slurm = on(machine(), "8b", compute={"slurm": {}, "gpus": 2})
    assert on_slurm.fits is None and on_slurm.gpu_memory_gib > 15
    assert on(machine(24), "1b", sweep={"lora.r": [8, 64]}).trainable_parameters == 45_088_768


def test_a_config_that_is_missing_or_tells_no_size_is_named(tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        estimate({"model": tmp_path, "data": "unread"}, read_data=False)
    assert fit_of(Recipe(model="any", data="any"), {"model_type": "odd"}, None, machine()) is None


@pytest.mark.slow
def test_the_command_reads_the_data_for_the_steps(tiny_model, chats, tmp_path):
    (tmp_path / "r.yaml").write_text(recipe(tiny_model, chats).model_dump_json(exclude_unset=True))
    said = cli("estimate", tmp_path / "r.yaml", "train.max_steps=null", "train.num_train_epochs=2", "--json")
    found = json.loads(said.stdout)
    assert (found["fits"], found["steps"], found["gpu_memory_gib"]) == (True, 22, None)
