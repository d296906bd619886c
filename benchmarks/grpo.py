"""GRPO on a real model: whether it learns, and how long a step takes beside TRL's.

    python benchmarks/grpo.py learn [SEED ...]     # picks the animal among three words
    python benchmarks/grpo.py tool [SEED ...]      # multiplies, with a calculator
    python benchmarks/grpo.py speed                # the same steps in nbfinetune and in TRL

Run it on an idle machine, with the model downloaded. `--model` names another.
"""

import argparse
import itertools
import os
import random
import re
import statistics
import tempfile
import time
from typing import Any

import nbfinetune
from nbfinetune.examples import animals
from nbfinetune.plan.hardware.placement import visible_gpus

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


def longer(completions: list[Any], **_: Any) -> list[int]:
    """It differs within every group. nbfinetune would skip a group with equal rewards, and TRL would not."""
    return [len(messages[0]["content"]) for messages in completions]


def step_seconds_of_trl(recipe: dict[str, Any]) -> tuple[list[float], list[float]]:
    """With its quickest settings here: all completions in one batch, and no recomputing."""
    import datasets
    import peft
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    rows = [
        row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in recipe["data"]["source"]
    ]
    on_gpu, ends = bool(visible_gpus()), list[float]()
    settings = recipe["train"] | {"per_device_train_batch_size": 64, "gradient_checkpointing": False}
    settings |= {
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "report_to": "none",
        "save_strategy": "no",
        "logging_steps": 1,
    }
    settings |= {"model_init_kwargs": {"dtype": "bfloat16" if on_gpu else "float32"}, "disable_tqdm": True}
    trainer = trl.GRPOTrainer(
        recipe["model"],
        longer,
        trl.GRPOConfig(os.environ["NBFINETUNE_HOME"], **settings),
        datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    lengths = [entry["completions/mean_length"] for entry in trainer.state.log_history if "reward" in entry]
    return [later - earlier for earlier, later in itertools.pairwise(ends)], lengths[1:]


def speed(model: str) -> None:
    """The learning rate is 0, so that both sample from one model. The first step is left out."""
    recipe = recipe_of("learn", model, 0) | {"reward": longer}
    recipe["data"].pop("eval")
    recipe["train"] |= {"max_steps": 5, "learning_rate": 0.0, "beta": 0.0}
    metrics = nbfinetune.finetune(recipe).wait().metrics[1:]
    ours = metrics["step_seconds"].tolist(), metrics["completions/mean_length"].tolist()
    for name, (seconds, lengths) in (("nbfinetune", ours), ("TRL", step_seconds_of_trl(recipe))):
        print(f"{name}: {statistics.fmean(seconds):.1f} s a step, length {statistics.fmean(lengths):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["learn", "tool", "speed"])
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"NBFINETUNE_HOME": home, "NBFINETUNE_TRACKING": "off"}
        for seed in options.seeds if options.kind != "speed" else ():
            learn(options.kind, options.model, seed)
        if options.kind == "speed":
            speed(options.model)
