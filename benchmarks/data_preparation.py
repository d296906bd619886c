"""Times the preparation of generated conversations, ours against TRL's.

    python benchmarks/data_preparation.py [--rows 100000] [--large 1000000]

Each arm runs in a new process with an empty cache, and is timed from the file to tokens on disk, after
its imports. TRL's arm is SFTTrainer's constructor on a tiny model, with its defaults: it makes no mask.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

WORDS = "the a of river number table quickly seven answer model why green query window London because".split()  # noqa: SIM905
MAX_LENGTH = 2048


def write_conversations(path: Path, rows: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            messages = [
                {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(low, high))) + "."}
                for _ in range(draw.randint(1, 3))
                for role, low, high in (("user", 5, 30), ("assistant", 10, 60))
            ]
            print(json.dumps({"messages": messages}), file=file)


def ours(data: Path, model: Path, scratch: Path) -> Callable[[], object]:
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    from nbfinetune.data.prepare import prepare
    from nbfinetune.recipe import Recipe

    AutoConfig.from_pretrained(
        model
    )  # imports the model's code, as the other arm does before its clock starts
    recipe = Recipe(model=str(model), data=str(data))
    return lambda: prepare(recipe, model, Path(tempfile.mkdtemp(dir=scratch)), MAX_LENGTH)


def trl(data: Path, model: Path, scratch: Path) -> Callable[[], object]:
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tiny = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    settings = SFTConfig(str(scratch), max_length=MAX_LENGTH, use_cpu=True, bf16=False, report_to="none")
    return lambda: SFTTrainer(
        tiny,
        settings,
        train_dataset=load_dataset("json", data_files=str(data), split="train", cache_dir=str(scratch)),
        processing_class=AutoTokenizer.from_pretrained(model),
    )


def measure(arm: str, data: Path, model: Path, scratch: Path) -> None:
    work = {"ours": ours, "trl": trl}[arm](data, model, scratch)
    wall, processor = time.perf_counter(), time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"{time.perf_counter() - wall:.1f} | {time.process_time() - processor:.1f} | {peak:.2f}")


def main() -> None:
    from nbfinetune.plan.hub import fetch_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--large", type=int, default=1_000_000, help="0 leaves this arm out")
    options = parser.parse_args()
    model = fetch_model(options.model).tokenizer
    arms = [("trl", "TRL", options.rows), ("ours", "nbfinetune", options.rows)]
    arms += [("ours", "nbfinetune, again", options.rows), ("ours", "nbfinetune", options.large)]
    print("| arm | rows | seconds | CPU seconds | peak GB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"NBFINETUNE_HOME": scratch, "TQDM_DISABLE": "1"}
        for arm, name, rows in filter(lambda arm: arm[2], arms):
            if not (data := Path(scratch, f"{rows}.jsonl")).exists():
                write_conversations(data, rows)
            command = [sys.executable, __file__, "--measure", arm, data, model, scratch]
            result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
            print(f"| {name} | {rows:,} | {result.stdout.splitlines()[-1]} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], *map(Path, sys.argv[3:]))
    else:
        main()
