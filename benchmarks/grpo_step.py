"""GRPO beside TRL and Unsloth, on models that are made on the spot, for a machine with no network.

    python benchmarks/grpo_step.py step [SHAPE]      a step of 8 prompts x 8 completions of up to 512 tokens
    python benchmarks/grpo_step.py sampling [SHAPE]  its sampling alone, against the GPU's memory bandwidth
    python benchmarks/grpo_step.py rise              the reward's curve, on a tiny model that is trained first

In `step` and `sampling` the model ends its answer with a chance of about 1 in 256 at each token.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import workload

PROMPTS, GROUP, PROMPT_TOKENS, LIMIT, MEAN_LENGTH = 8, 8, 100, 512, 256
END = workload.SPECIAL_IDS["eos_token_id"]


def longer(completions: list[Any], **_: Any) -> list[int]:
    """It differs within every group, so nbfinetune skips none."""
    return [len(messages[0]["content"]) for messages in completions]


def repeats_the_first(completions: list[Any], first: list[str], **_: Any) -> list[float]:
    answers = (messages[0]["content"].split() for messages in completions)
    return [float(answer == [word]) for answer, word in zip(answers, first, strict=True)]


def model_that_ends(shape: str) -> Any:
    """Every embedding gets a constant, which only the end token's logit reads."""
    import torch

    model = workload.random_model(shape, tie_word_embeddings=False).requires_grad_(False)
    head, embeddings = model.lm_head.weight, model.get_input_embeddings().weight
    embeddings[:, 0], head[:, 0], head[END] = 1000, 0, 0
    head[END, 0] = 1
    logits = model(torch.arange(5, 64, device=model.device)[None]).logits[0].float()
    wanted = logits[:, END + 1 :].logsumexp(1).mean() - math.log(MEAN_LENGTH)
    head[END, 0] = wanted / logits[:, END].mean()
    return model


def asked(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def train(
    tool: str,
    model: Path | str,
    rows: list[dict[str, Any]],
    reward: str,
    keys: dict[str, Any],
    work: Path,
    micro_batches: int = PROMPTS,
) -> list[dict[str, float]]:
    """Each step's metrics, with the `time` of its end. nbfinetune chooses its own micro-batches."""
    data = workload.write_rows(work / "rows.jsonl", rows)
    keys = keys | {"num_generations": GROUP, "beta": 0.0, "warmup_steps": 0, "lr_scheduler_type": "constant"}
    keys |= {"loss_type": "dapo", "mask_truncated_completions": False, "weight_decay": 0.0}
    if tool == "nbfinetune":
        import nbfinetune

        recipe = {"model": model, "data": {"source": data, "eval": 0}, "reward": f"{__file__}:{reward}"}
        run = nbfinetune.finetune(recipe | {"lora": {"r": 16, "lora_alpha": 16}, "train": keys}).wait()
        return run.metrics.to_dict("records")
    arm = {"tool": tool, "work": "grpo", "model": str(model), "data": data, "reward": reward, "train": keys}
    arm |= {
        "steps": keys["max_steps"],
        "batch": PROMPTS * GROUP // micro_batches,
        "accumulate": micro_batches,
        "four_bit": False,
        "checkpointing": False,
        "optim": "adamw_torch_fused",
        "max_length": 1024,
        "targets": workload.TARGETS,
    }
    (folder := work / tool).mkdir()
    with (folder / "log").open("w") as log:
        command = [sys.executable, Path(__file__).absolute().with_name("peer.py"), json.dumps(arm)]
        if subprocess.run(command, cwd=folder, stdout=log, stderr=log).returncode:
            raise RuntimeError((folder / "log").read_text()[-3000:])
    measured = json.loads((folder / "measured.json").read_text())
    return [row | {"time": end} for row, end in zip(measured["log"], measured["step_ends"], strict=False)]


def time_steps(
    tool: str,
    model: Path | str,
    rows: list[dict[str, Any]],
    keys: dict[str, Any],
    work: Path,
    micro_batches: int = PROMPTS,
) -> None:
    """The learning rate is 0, so that all tools sample from one model. The first step is left out."""
    first, *later = train(tool, model, rows, "longer", keys | {"learning_rate": 0.0}, work, micro_batches)
    seconds = (later[-1]["time"] - first["time"]) / len(later)
    length = statistics.fmean(row["completions/mean_length"] for row in later)
    print(f"{tool}: {seconds:.2f} s a step, with completions of {length:.1f} tokens", flush=True)


def step(options: argparse.Namespace, work: Path) -> None:
    import torch

    words, draw = workload.SHAPES[options.shape]["vocab_size"], np.random.default_rng(0)
    model_that_ends(options.shape).save_pretrained(work / "model")
    torch.cuda.empty_cache()
    workload.tokenizer_of(words).save_pretrained(work / "model")
    rows = [{"prompt": asked(workload.text(draw, PROMPT_TOKENS, words))} for _ in range(3 * PROMPTS)]
    for tool in options.tools:
        time_steps(tool, work / "model", rows, {"max_steps": 3, "max_completion_length": LIMIT}, work)


def bandwidth() -> float:
    """In TB/s: the better of a large sum and a large copy."""
    import torch
    from triton.testing import do_bench

    source, target = torch.randn(2, 2**30, device="cuda")
    read, copy = (do_bench(run, return_mode="median") for run in (source.sum, lambda: target.copy_(source)))
    return source.nbytes / min(read, copy / 2) / 1e9


def sampling(options: argparse.Namespace, work: Path) -> None:
    """The floor is the time to read the weights for each token, and the cache of each unfinished row."""
    import profile_step
    import torch

    from nbfinetune.inference.choosing import Completion
    from nbfinetune.inference.generator import Generator
    from nbfinetune.train.device import Device
    from nbfinetune.train.engines.fast.engine import choose_ops
    from nbfinetune.train.engines.fast.fused import FusedDecoder

    device, base = (
        Device.named("cuda" if torch.cuda.is_available() else "cpu"),
        model_that_ends(options.shape),
    )
    config, weights = base.config, base.num_parameters() - base.get_input_embeddings().weight.numel()
    model = profile_step.with_adapter(base, options.shape).eval()
    decoder = FusedDecoder(model, choose_ops(torch.bfloat16, device)[0], torch.bfloat16, device)
    profile_step.one_gradient_buffer([each for each in model.parameters() if each.requires_grad])
    decoder.take_adapters()
    token_step = decoder.token_step()
    prompts = np.random.default_rng(0).integers(5, config.vocab_size, (PROMPTS, PROMPT_TOKENS)).tolist()

    def sample(limit: int) -> list[int]:
        every = [Completion(one, limit, (n, m)) for n, one in enumerate(prompts) for m in range(GROUP)]
        with torch.autocast(device.torch_device.type, torch.bfloat16):
            Generator(model, [END], 1.0, token_step=token_step).complete(every)
        return [len(one.ids) for one in every]

    def timed() -> tuple[float, list[int]]:
        began, lengths = time.perf_counter(), sample(LIMIT)
        return time.perf_counter() - began, lengths

    sample(LIMIT)  # as a run's first step does, it compiles the kernels and records the graphs
    seconds, lengths = sorted(timed() for _ in range(3))[1]
    each = 2 * config.num_key_value_heads * config.head_dim
    cached = sum(PROMPT_TOKENS + n for length in lengths for n in range(length)) * config.num_hidden_layers
    moved = 2 * (max(lengths) * weights + cached * each) / 1e12
    print(f"{sum(lengths):,} tokens in {seconds:.2f} s, for which {moved:.2f} TB must be read.")
    if device.on_gpu:
        rate, most = moved / seconds, bandwidth()
        print(f"That is {rate:.2f} TB/s, or {rate / most:.1%} of this GPU's {most:.2f}.")
        print("For 100 tokens of each row:")
        profile_step.profile(lambda _: sample(100), [[]])


def rise(options: argparse.Namespace, work: Path) -> None:
    """The model learns to repeat one of two words, mostly the second. It is then rewarded for the first."""
    import nbfinetune

    workload.random_model("tiny", vocab_size=32).save_pretrained(work / "random")
    workload.tokenizer_of(32).save_pretrained(work / "random")
    draw = np.random.default_rng(0)
    pairs = [[f"w{word}" for word in draw.choice(range(5, 32), 2, replace=False)] for _ in range(16_000)]
    answers = ({"role": "assistant", "content": pair[int(draw.random() < 0.75)]} for pair in pairs)
    chats = [
        {"messages": [*asked(" ".join(pair)), answer]} for pair, answer in zip(pairs, answers, strict=True)
    ]
    recipe = {"model": work / "random", "data": {"source": chats, "eval": 0}, "lora": False}
    keys = {"max_steps": 250, "per_device_train_batch_size": 64, "learning_rate": 3e-3}
    nbfinetune.finetune(recipe | {"train": keys}).wait().merge(work / "model")
    rows = [{"prompt": asked(" ".join(pair)), "first": pair[0]} for pair in pairs[:400]]
    keys = {"max_steps": 40, "learning_rate": 3e-3, "max_completion_length": 4}
    for tool in options.tools:
        rewards = [
            row["reward"] for row in train(tool, work / "model", rows, "repeats_the_first", keys, work)
        ]
        print(
            f"{tool}, by fives:",
            *(f"{mean:.2f}" for mean in np.reshape(rewards, (-1, 5)).mean(1)),
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["step", "sampling", "rise"])
    parser.add_argument("shape", nargs="?", default="qwen3-4b", choices=workload.SHAPES)
    parser.add_argument("--tools", nargs="+", default=["nbfinetune", "trl", "unsloth"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"NBFINETUNE_HOME": f"{scratch}/home", "NBFINETUNE_TRACKING": "off"}
        {"step": step, "sampling": sampling, "rise": rise}[given.what](given, Path(scratch))
