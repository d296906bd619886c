"""GRPO on a real model: whether it learns, and how long a step takes beside TRL's.

    python benchmarks/grpo.py learn [SEED ...]     # picks the animal among three words
    python benchmarks/grpo.py tool [SEED ...]      # multiplies, with a calculator
    python benchmarks/grpo.py speed                # the same steps in nbfinetune and in TRL

Run it on an idle machine, with the model downloaded. `--model` names another.
"""

import argparse
import os
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import grpo_step

import nbfinetune
from nbfinetune.examples import animals

TRAIN = {"max_steps": 30, "learning_rate": 3e-4, "max_completion_length": 20, "num_generations": 8}


def names_only_the_animal(completion: str, completion_truncated: bool, animal: str, words: list[str]) -> bool:
    return not completion_truncated and [word for word in words if word in completion.lower()] == [animal]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def has_the_product(completion: str, product: int) -> bool:
    return re.findall(r"\d+", completion)[-1:] == [str(product)]


def products(count: int, seed: int) -> list[dict[str, Any]]:
    """The model was never taught to call tools, so each prompt begins with one worked example."""
    call = {"function": {"name": "multiply", "arguments": {"a": 12, "b": 34}}}
    example = [
        {"role": "user", "content": "What is 12 times 34?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "408"},
        {"role": "assistant", "content": "408"},
    ]
    draw = random.Random(seed)
    pairs = [(draw.randint(13, 99), draw.randint(13, 99)) for _ in range(count)]
    return [
        {"messages": [*example, {"role": "user", "content": f"What is {a} times {b}?"}], "product": a * b}
        for a, b in pairs
    ]


def recipe_of(kind: str, model: str, seed: int) -> dict[str, Any]:
    if kind == "tool":
        train = TRAIN | {
            "max_steps": 12,
            "max_completion_length": 64,
            "max_tool_calling_iterations": 1,
            "seed": seed,
        }
        data = {"source": products(400, 0), "eval": products(50, 1)}
        return {
            "model": model,
            "data": data,
            "reward": has_the_product,
            "tools": multiply,
            "chat_template": "chatml",
            "train": train,
        }
    data = {"source": animals.training_questions(400), "eval": animals.held_out_questions(100)}
    return {"model": model, "data": data, "reward": names_only_the_animal, "train": TRAIN | {"seed": seed}}


def learn(kind: str, model: str, seed: int) -> None:
    recipe, began = recipe_of(kind, model, seed), time.monotonic()
    recipe["train"]["eval_steps"] = recipe["train"]["max_steps"]
    metrics = (run := nbfinetune.finetune(recipe).wait()).metrics
    before, after = metrics["eval_reward"].dropna().iloc[[0, -1]]
    print(f"seed {seed}: held-out reward {before:.0%} to {after:.0%}, in {time.monotonic() - began:.0f} s")
    print("  training reward:", *(f"{value:.2f}" for value in metrics["reward"].dropna()))
    print("  last completions:", run.rollouts["completion"].tolist()[-24::8], flush=True)


def speed(model: str, work: Path) -> None:
    """TRL is quickest here with all completions in one batch."""
    rows = [{"prompt": grpo_step.asked(row["question"])} for row in animals.training_questions(400)]
    keys = {"max_steps": 5, "max_completion_length": TRAIN["max_completion_length"]}
    for tool in ("nbfinetune", "trl"):
        grpo_step.time_steps(tool, model, rows, keys, work, micro_batches=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["learn", "tool", "speed"])
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"NBFINETUNE_HOME": f"{scratch}/home", "NBFINETUNE_TRACKING": "off"}
        for seed in options.seeds if options.kind != "speed" else ():
            learn(options.kind, options.model, seed)
        if options.kind == "speed":
            speed(options.model, Path(scratch))
