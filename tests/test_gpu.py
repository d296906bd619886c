"""Whole runs on an NVIDIA GPU. The kernels' own tests, in fast/, use the GPU too where there is one."""

import importlib.util
import os
import socket
import subprocess
import sys

import pytest

from nbfinetune import finetune
from nbfinetune.plan.hardware.placement import visible_gpus
from tests import families, seeing, tiny
from tests.train import grpo
from tests.training import HAS_DEEPSPEED, curve, notes, start, wait_for_step, weights

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not visible_gpus(), reason="needs an NVIDIA GPU"),
    pytest.mark.usefixtures("no_mlflow"),
]
# By id, so that runs share the GPU and need not wait for each other.
ON_GPU = {"compute__gpus": [0], "data__eval": 5, "train__max_steps": 8, "train__learning_rate": 2e-3}


@pytest.mark.parametrize(
    ("engine", "family", "settings"),
    [
        ("fast", "llama", {}),
        ("fast", "llama", {"load_in_4bit": True, "train__optim": "adamw_8bit"}),
        ("fast", "llama", {"lora": False, "train__learning_rate": 2e-4}),
        ("fast", "llama", {"lora__use_dora": True}),
        *(("fast", family, {}) for family in ("mistral", "qwen2", "qwen3", "phi3")),
        ("unsloth", "llama", {}),
    ],
    ids=str,
)
def test_an_engine_gives_the_losses_of_trl(tmp_path, chats, engine, family, settings):
    if engine == "unsloth" and not importlib.util.find_spec("unsloth"):
        pytest.skip("needs the unsloth extra")
    shape = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    window = {} if family == "llama" else {"sliding_window": 9}
    if family.startswith("qwen"):
        window |= {"use_sliding_window": True, "max_window_layers": 1}
    model = tiny.save_model(tmp_path / "model", family, **shape, **window)
    runs = [start(model, chats, engine=name, **ON_GPU | settings) for name in (engine, "trl")]
    ours, reference = (run.wait() for run in runs)
    assert f"Engine: {engine}" in notes(ours)
    assert "without its GPU kernels" not in notes(ours)
    if engine == "unsloth":
        assert "Padding-free auto-enabled" in (ours.folder / "attempts/1/rank-0.log").read_text()
    for column in ("loss", "eval_loss"):
        assert curve(ours, column) == pytest.approx(curve(reference, column), rel=0.01)
    assert curve(ours, "eval_loss")[8] < curve(ours, "eval_loss")[0] - 0.1


@pytest.mark.parametrize("family", families.FAMILIES)
def test_fast_gives_the_losses_of_trl_on_a_familys_own_layers(tmp_path, chats, family):
    model = families.save(family, tmp_path / "model")
    ours, reference = (
        run.wait() for run in [start(model, chats, engine=name, **ON_GPU) for name in ("fast", "trl")]
    )
    assert "Engine: fast" in notes(ours)
    assert curve(ours) == pytest.approx(curve(reference), rel=0.01)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "qwen3_vl", "gemma3"])
def test_fast_gives_the_losses_of_trl_on_images(tmp_path, family):
    model = seeing.save(family, tmp_path / "model")
    rows = {"data__source": [{"messages": messages} for messages in seeing.CONVERSATIONS], "data__eval": 0}
    runs = [start(model, "rows", engine=name, **ON_GPU | rows) for name in ("fast", "trl")]
    ours, reference = (run.wait() for run in runs)
    assert "Engine: fast" in notes(ours)
    assert curve(ours) == pytest.approx(curve(reference), rel=0.01)


def test_a_run_that_takes_turns_in_a_sweep_has_the_losses_that_it_has_alone(tiny_model, chats):
    sweep = start(tiny_model, chats, **ON_GPU, sweep={"lora.r": [8, 16], "halving": True})
    alone = [start(tiny_model, chats, **ON_GPU, lora__r=rank) for rank in (8, 16)]
    runs = sweep.wait().runs
    assert sorted(run.status for run in runs) == ["finished", "stopped"]
    for run, other in zip(runs, alone, strict=True):
        assert curve(run) == pytest.approx({n: curve(other.wait())[n] for n in curve(run)}, rel=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_4_bit_run_chats_is_scored_and_merges(tmp_path, chats, family, capsys):
    model = families.save(family, tmp_path / "model")
    run = start(model, chats, **ON_GPU | {"load_in_4bit": True, "data__eval": 4}).wait()
    assert run.chat("hello", max_new_tokens=4).tuned is not None
    assert len(run.evaluate(max_new_tokens=4).examples) == 4
    assert len(run.suspects(answers=1)) > 4
    assert (run.merge() / "model.safetensors").is_file() and "Drift on 4" in capsys.readouterr().err


def test_4_bit_experts_give_the_losses_that_they_give_on_a_cpu(tmp_path, chats):
    model, common = families.save("mixtral", tmp_path / "model"), ON_GPU | {"load_in_4bit": True}
    runs = [start(model, chats, engine="fast", **common | {"compute__gpus": gpus}) for gpus in ([0], 0)]
    ours, reference = (run.wait() for run in runs)
    assert "Engine: fast" in notes(ours)
    assert curve(ours) == pytest.approx(curve(reference), rel=0.02)


@pytest.mark.skipif(not importlib.util.find_spec("unsloth"), reason="needs the unsloth extra")
@pytest.mark.parametrize("family", ["gemma3", "lfm2", "qwen3_moe"])
def test_all_linear_means_the_same_layers_to_unsloth(tmp_path, chats, family):
    model = families.save(family, tmp_path / "model")
    runs = [start(model, chats, engine=name, **ON_GPU) for name in ("unsloth", "trl")]
    ours, reference = (run.wait() for run in runs)
    assert weights(ours.output).keys() == weights(reference.output).keys()
    assert curve(ours, "eval_loss") == pytest.approx(curve(reference, "eval_loss"), rel=0.03)
    assert (ours.merge() / "model.safetensors").is_file()
    again = start(ours, chats, engine="unsloth", **ON_GPU).wait()
    assert curve(again, "eval_loss")[0] == pytest.approx(curve(ours, "eval_loss")[8], rel=0.01)


@pytest.mark.parametrize(
    ("strategy", "family", "settings"),
    [
        ("fsdp", "mixtral", {}),
        ("fsdp", "llama", {"lora": False, "train__learning_rate": 2e-4}),
        ("fsdp", "llama", {"train__fp16": True}),
        ("zero2", "llama", {"lora": False, "train__learning_rate": 2e-4}),
        ("zero3", "llama", {}),
    ],
    ids=str,
)
def test_a_sharded_strategy_gives_the_losses_of_ddp(tmp_path, chats, strategy, family, settings):
    """One rank has nothing to share, but it wraps, steps, saves, restores and gathers over NCCL."""
    if strategy != "fsdp" and not HAS_DEEPSPEED:
        pytest.skip("needs the deepspeed extra")
    model = tiny.save_model(tmp_path / "model", family, initializer_range=0.05)
    computes = ({"compute__strategy": strategy, "compute__offload": strategy == "zero3"}, {})
    runs = [start(model, chats, engine="trl", **ON_GPU | settings | compute) for compute in computes]
    sharded, reference = (run.wait() for run in runs)
    assert f"With one rank, {strategy} has nobody to share" in notes(sharded)
    assert any(sharded.folder.glob("checkpoints/checkpoint-8/shards/*"))
    for column in ("loss", "eval_loss"):
        assert curve(sharded, column) == pytest.approx(curve(reference, column), rel=0.01)
    assert curve(sharded, "eval_loss")[8] < curve(sharded, "eval_loss")[0] - 0.1
    assert (sharded.merge() / "model.safetensors").is_file()


def test_a_run_that_is_stopped_and_resumed_ends_as_one_that_is_not(tiny_model, chats):
    settings = ON_GPU | {"train__max_steps": 300, "lora__lora_dropout": 0.0}
    whole, broken = (start(tiny_model, chats, **settings) for _ in range(2))
    wait_for_step(broken, 3)
    broken.stop()
    assert broken.status == "stopped"
    broken.resume().wait()
    for column in ("loss", "eval_loss"):
        assert curve(broken, column) == pytest.approx(curve(whole.wait(), column), rel=1e-3)
    assert weights(broken.output).keys() == weights(whole.output).keys()


@pytest.mark.parametrize("engine", ["fast", "trl"])
def test_fp16_trains_and_the_result_chats(tiny_model, chats, engine):
    run = start(tiny_model, chats, **ON_GPU, engine=engine, train__fp16=True).wait()
    assert f"Engine: {engine}" in notes(run)
    assert curve(run, "eval_loss")[8] < curve(run, "eval_loss")[0]
    answer = run.chat("Count to 3, 1.", max_new_tokens=8)
    assert answer.base != answer.tuned


def test_too_little_memory_is_named_with_the_fix(tiny_model, chats):
    run = start(tiny_model, chats, **ON_GPU, compute__max_memory="3MiB")
    with pytest.raises(RuntimeError, match=r"out of GPU memory.*raise compute.max_memory"):
        run.wait()


def test_a_rank_joins_an_nccl_group_on_a_port_that_was_bound_for_it():
    """One GPU takes one rank, so this is as much of NCCL as it can show."""
    script = """
import datetime, torch, torch.distributed as dist
from nbfinetune.train.group import Group
group = Group.join("cuda", datetime.timedelta(seconds=60))
ones = torch.ones(3, device=group.device.torch_device)
dist.all_reduce(ones)
print(dist.get_backend(), ones.sum().item(), group.sum(2)[0])
"""
    with socket.create_server(("127.0.0.1", 0)) as store:
        env = {
            "RANK": "0",
            "WORLD_SIZE": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.getsockname()[1]),
            "NBFINETUNE_STORE_FD": str(store.fileno()),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | env, pass_fds=[store.fileno()], text=True
        )
    assert output.split()[-3:] == ["nccl", "3.0", "2.0"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"load_in_4bit": True}),
        ("llama", {"engine": "trl"}),
        ("llama", {"compute__strategy": "fsdp"}),
        ("qwen3_5_moe", {}),
        ("gemma4", {}),
    ],
    ids=str,
)
def test_grpo_samples_the_model_that_it_trains_and_its_reward_rises(tmp_path, family, settings):
    model = (
        grpo.save_model(tmp_path / "model")
        if family == "llama"
        else families.save(family, tmp_path / "model")
    )
    train = {"train__max_steps": 30, "train__stall_patience": 0, "train__max_completion_length": 8}
    run = finetune(
        grpo.recipe(model, compute__gpus=[0], train__per_device_train_batch_size=32, **train, **settings)
    ).wait()
    rewards = list(curve(run, "reward").values())
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.15
    assert max(curve(run, "sampling/gap").values()) < 0.1
