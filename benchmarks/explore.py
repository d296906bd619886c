"""Measures how well wrong rows are found, what keeping rows' losses costs, and what a sweep saves.

python benchmarks/explore.py suspects            # the quickstart's data, with 5% of the answers swapped
python benchmarks/explore.py suspects NEWS.csv   # AG News, with 5% of the labels changed
python benchmarks/explore.py cost
python benchmarks/explore.py sweep SHAPE [STEPS]   # a shape of workload.py
"""

import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas
import workload

import nbfinetune
from nbfinetune.examples import sql

SMALL = os.environ.get("NBFINETUNE_EXAMPLE_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
RATES, RANKS = [5e-5, 1e-4, 2e-4, 4e-4], [8, 16]


def spoil(rows: list[dict[str, str]], key: str, seed: int) -> set[int]:
    """Gives one row in twenty another row's value. Returns their lines."""
    draw, values = random.Random(seed), [row[key] for row in rows]
    places = draw.sample(range(len(rows)), round(len(rows) / 20))
    for place in places:
        rows[place][key] = draw.choice([value for value in values if value != values[place]])
    return {place + 1 for place in places}


def quickstart(questions: list[dict[str, str]], **train: Any) -> dict[str, Any]:
    train |= {"per_device_train_batch_size": 4, "learning_rate": 1e-3, "warmup_steps": 3}
    return {
        "model": SMALL,
        "data": sql.as_chats(questions),
        "lora": {"r": 16, "lora_alpha": 32},
        "train": train,
    }


def suspects(work: Path, news: str | None = None) -> None:
    for seed in range(3):
        if news:
            table = pandas.read_csv(news)
            rows = table.assign(text=table.title + ". " + table.description)[["text", "label"]].to_dict(
                "records"
            )
            wrong = spoil(rows, "label", seed)
            recipe = {"model": "sentence-transformers/all-MiniLM-L6-v2", "data": rows, "task": "classify"}
        else:
            wrong = spoil(rows := sql.training_questions(150), "sql", seed)
            recipe = quickstart(rows)
        run, began = nbfinetune.finetune(recipe).wait(), time.perf_counter()
        found = len(wrong & set(run.suspects(answers=15).line[: len(rows) // 10]))
        took = time.perf_counter() - began
        print(
            f"seed {seed}: {found} of {len(wrong)} in the top tenth ({found / len(wrong):.0%}), {took:.0f} s"
        )


def cost(work: Path) -> None:
    """A difference of whole runs would be lost in their noise, so the added work is timed by itself."""
    import torch

    from nbfinetune.runs.step_files import append_line

    run = nbfinetune.finetune(quickstart(sql.training_questions(150), max_steps=12)).wait()
    step, tokens, times = run.metrics["step_seconds"].median(), torch.rand(8 * 570), []
    owners = torch.arange(len(tokens)) // 570
    for n in range(1000):
        began = time.perf_counter()
        losses = (torch.zeros(8).index_add_(0, owners, tokens) / 570).tolist()
        append_line(work / "rows.jsonl", n, steps=[n] * 8, rows=[*range(8)], losses=losses, weights=[570] * 8)
        times.append(time.perf_counter() - began)
    print(f"{1e3 * statistics.median(times):.3f} ms, of a step of {1e3 * step:.0f} ms")


def sweep(work: Path, shape: str, steps: str = "50") -> None:
    workload.write_model(shape, work / "model")
    workload.write_examples(work / "rows.jsonl")
    train = {"max_steps": int(steps), "per_device_train_batch_size": workload.ROWS_PER_STEP}
    recipe = {
        "model": str(work / "model"),
        "data": {"source": str(work / "rows.jsonl"), "eval": 8},
        "train": train,
    }
    grid = {"train.learning_rate": RATES, "lora.r": RANKS}
    arms = {
        "shared": {"sweep": grid},
        "shared, with halving": {"sweep": grid | {"halving": True}},
        # A variable of its own keeps a run out of a shared process.
        "a process for each": {"sweep": grid, "compute": {"env": {"ALONE": "1"}}},
    }
    curves = {}
    for name, keys in arms.items():
        began = time.perf_counter()
        runs = nbfinetune.finetune(recipe | keys).wait().runs
        print(f"{name}: {time.perf_counter() - began:.0f} s", flush=True)
        curves[name] = pandas.concat([run.metrics.set_index("step")["loss"] for run in runs], axis=1).dropna(
            how="all"
        )
    alone = curves.pop("a process for each").to_numpy()
    for name, own in curves.items():
        print(f"{name}: a loss differs by at most {(own / alone - 1).abs().max().max():.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"NBFINETUNE_HOME": f"{scratch}/home", "NBFINETUNE_TRACKING": "off"}
        {"suspects": suspects, "cost": cost, "sweep": sweep}[sys.argv[1]](Path(scratch), *sys.argv[2:])
