"""Times `nbfinetune run` beside Unsloth and plain TRL, and prints a table.

    python benchmarks/speed.py                       every case on a GPU with random weights
    python benchmarks/speed.py gemma3-4b --cold      no arm starts with compiled kernels
    python benchmarks/speed.py 3b 3b-8gib            some cases
    python benchmarks/speed.py cpu --data FILE       SmolLM2-135M on the CPU, on a file of your own
    python benchmarks/speed.py trained --data FILE   the engines' losses with that model, on a GPU

Each arm is a process of its own, on the same rows in the same order. Arms run one after another, and
share each tool's compiled kernels, but for those of the `cold` case, which start with none.
With `--together GIB`, those that fit in that much GPU memory start at once: see crowd.py.
"""

import argparse
import functools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import image_workload
import workload
from crowd import Crowd
from safetensors import safe_open

HERE = Path(__file__).absolute().parent
TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Arm:
    tool: str
    """`unsloth` or `trl` alone, or `nbfinetune:ENGINE`."""
    batch: int = 2
    accumulate: int = 4
    checkpointing: bool = True
    four_bit: bool = False
    fp32: bool = False
    fp8: bool = False
    max_memory: str | None = None
    """AS_THE_FIRST takes the peak of the case's first arm. If the second needed no more, it is skipped."""
    optim: str = "adamw_torch_fused"
    steps: int = workload.STEPS
    work: str = "sft"

    def __str__(self) -> str:
        words = [self.tool, f"{self.batch}x{self.accumulate}", self.max_memory, self.four_bit and "4-bit"]
        words += [self.fp32 and "fp32", self.fp8 and "fp8"]
        recomputes = self.checkpointing and self.tool != FAST.tool
        return " ".join(filter(None, [*words, recomputes and "checkpointing"]))


AS_THE_FIRST = "as the first"
FAST = Arm("nbfinetune:fast")
FP8 = replace(FAST, fp8=True)
UNSLOTH_LEAN = Arm("unsloth", batch=8, accumulate=1)
UNSLOTH_BEST = replace(UNSLOTH_LEAN, checkpointing=False)
TRL_BEST = Arm("trl", batch=4, accumulate=2, checkpointing=False)
TUTORIAL = {"steps": 25, "optim": "adamw_8bit"}
ON_CPU = {"batch": 4, "accumulate": 1, "steps": 20}


def beside_unsloth(work: str = "sft", rows: int = workload.ROWS_PER_STEP) -> list[Arm]:
    """Unsloth at its best; `fast`; and `fast` in as little memory as Unsloth took."""
    common, batch = {"steps": 20, "work": work}, min(FAST.batch, rows)
    ours = replace(FAST, batch=batch, accumulate=rows // batch, **common)
    return [replace(UNSLOTH_BEST, batch=rows, **common), ours, replace(ours, max_memory=AS_THE_FIRST)]


FAMILIES = [name for name, keys in workload.SHAPES.items() if keys["model_type"] not in ("llama", "qwen3")]
ONE_ROW = replace(FAST, batch=1, accumulate=1, steps=2, work="100k")

# The model's shape, or None for a trained model, and the arms. Each is compared with the case's first.
CASES = {
    "cold": ("3b", [Arm("unsloth", **TUTORIAL), replace(FAST, **TUTORIAL)]),
    "3b": ("3b", [UNSLOTH_BEST, FAST, FP8, replace(FAST, max_memory=AS_THE_FIRST)]),
    "3b-8gib": ("3b", [UNSLOTH_LEAN, replace(FAST, max_memory="8GiB")]),
    "3b-qlora": (
        "3b",
        [replace(UNSLOTH_LEAN, four_bit=True), replace(FAST, four_bit=True, max_memory="4GiB")],
    ),
    "1b": ("1b", [UNSLOTH_BEST, FAST]),
    "8b": ("8b", [UNSLOTH_BEST, FAST, FP8, replace(FAST, max_memory=AS_THE_FIRST)]),
    "3b-dpo": ("3b", beside_unsloth("dpo", 4)),
    "3b-16k": ("3b", beside_unsloth("16k", 1)),
    "8b-100k": ("8b", [replace(ONE_ROW, four_bit=True, max_memory="23GiB")]),
    **{shape: (shape, beside_unsloth()) for shape in FAMILIES},
    # Unsloth pads this family's rows, so a whole step in one batch is mostly padding.
    "gpt-oss-20b": (
        "gpt-oss-20b",
        [replace(UNSLOTH_BEST, batch=4, accumulate=2, steps=20), *beside_unsloth()[1:]],
    ),
    "qwen3.5-4b-images": ("qwen3.5-4b-images", beside_unsloth("images")[:2]),
    "tiny-images": ("tiny-images", [replace(arm, work="images", steps=4) for arm in (TRL_BEST, FAST)]),
    "trl": ("3b", [TRL_BEST, Arm("trl")]),
    "engines": (
        "3b",
        [replace(TRL_BEST, tool="nbfinetune:trl"), replace(UNSLOTH_BEST, tool="nbfinetune:unsloth")],
    ),
    "fp32": ("3b", [replace(TRL_BEST, tool="nbfinetune:trl", batch=1, accumulate=8, fp32=True)]),
    "trained": (None, [Arm("nbfinetune:trl"), FAST, Arm("nbfinetune:trl", fp32=True)]),
    "cpu": (None, [Arm("trl", **ON_CPU), Arm("trl", checkpointing=False, **ON_CPU), replace(FAST, **ON_CPU)]),
}

# With --together: the GPU memory, in GiB, that is set aside for an arm of a case.
ROOM = {"3b": 32, "8b": 62, "3b-dpo": 43, "3b-16k": 44, "8b-100k": 25, "qwen3.5-4b": 48, "gemma3-4b": 41}
ROOM |= {"qwen3-30b-12-layers": 33, "gemma4-e4b": 64, "gpt-oss-20b": 100, "lfm2.5-1.2b": 15}
ROOM |= {"qwen3.5-4b-images": 60}


def max_length(arm: Arm) -> int:
    return workload.LONG_ROWS.get(arm.work, workload.MAX_LENGTH)


def recipe_for(arm: Arm, model: str, data: Path, targets: list[str] = workload.TARGETS) -> dict[str, Any]:
    return {
        "model": model,
        "data": {"source": str(data), "eval": 0},
        "engine": arm.tool.partition(":")[2],
        "load_in_4bit": arm.four_bit,
        "lora": {"r": 16, "lora_alpha": 16, "target_modules": targets},
        "train": {
            "max_steps": arm.steps,
            "learning_rate": 2e-4,
            "warmup_steps": 5,
            "per_device_train_batch_size": arm.batch,
            "gradient_accumulation_steps": arm.accumulate,
            "gradient_checkpointing": arm.checkpointing,
            "optim": arm.optim,
            **({"fp8": True} if arm.fp8 else {}),
            "max_length": max_length(arm),
            "train_sampling_strategy": "sequential",
            **({"bf16": False, "tf32": True} if arm.fp32 else {}),
        },
        "compute": {"max_memory": arm.max_memory},
    }


def _steps_done(folder: Path) -> int:
    if events := next(folder.glob("home/runs/*/attempts/*/events.jsonl"), None):
        return events.read_text().count('"step_seconds"')
    return len((folder / "steps").read_text().split()) if (folder / "steps").exists() else 0


def _adapter_size(folder: Path) -> int:
    """So that it shows if the tools adapt different layers."""
    with safe_open(next(folder.rglob("adapter_model.safetensors")), "numpy") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118


def measure(arm: Arm, case: str, model: str, data: Path, caches: Path, crowd: Crowd) -> dict[str, Any]:
    folder, targets = Path(tempfile.mkdtemp(dir=data.parent, prefix="arm-")), workload.targets(CASES[case][0])
    env = os.environ | {
        "NBFINETUNE_HOME": str(folder / "home"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "UNSLOTH_COMPILE_LOCATION": str(caches / "unsloth"),
    }
    cli, estimate, phases = [sys.executable, "-m", "nbfinetune"], None, {}
    run = functools.partial(
        crowd.run,
        folder=folder,
        env=env,
        gib=ROOM.get(case, math.inf),
        is_timed=lambda: workload.WARMUP // 2 <= _steps_done(folder) < arm.steps,
    )
    if arm.tool.startswith("nbfinetune"):
        (folder / "recipe.yaml").write_text(json.dumps(recipe_for(arm, model, data, targets)))
        ran = run([*cli, "run", "recipe.yaml", "--name", "arm"])
        saved = time.time()
        shown = json.loads(subprocess.check_output([*cli, "show", "arm", "--json"], env=env))
        assert shown["engine"] == arm.tool.partition(":")[2], shown["notes"]
        assert not re.search("has no effect|without its GPU kernels", str(shown["notes"])), shown["notes"]
        ends, losses = ([row[key] for row in shown["metrics"]] for key in ("time", "loss"))
        events = (
            json.loads(line) for path in folder.glob("home/runs/*/attempts/*/*.jsonl") for line in path.open()
        )
        for event in (event for event in events if event.get("kind") == "phase"):
            phases.setdefault(event["phase"], ran.seconds_until(event["time"]))
        peak = shown["metrics"][-1].get("peak_memory_gib")
        told = subprocess.run(
            [*cli, "estimate", "recipe.yaml", "--json"], cwd=folder, env=env, capture_output=True
        )
        estimate = json.loads(told.stdout)["gpu_memory_gib"]
    else:
        settings = json.dumps(
            asdict(arm)
            | {"model": model, "data": str(data), "targets": targets, "max_length": max_length(arm)}
        )
        ran = run([sys.executable, str(HERE / "peer.py"), settings])
        measured = json.loads((folder / "measured.json").read_text())
        ends, losses, peak, saved = (measured[key] for key in ("step_ends", "losses", "peak_gib", "saved"))
    tokens_in = (image_workload if arm.work == "images" else workload).tokens_in
    lengths = [tokens_in(json.loads(line)) for line in data.read_text().splitlines()]
    rows = arm.batch * arm.accumulate
    return workload.speeds(ends, [sum(lengths[step * rows :][:rows]) for step in range(len(ends))]) | {
        "peak_gib": round(peak or ran.host_gib, 2),
        "estimate_gib": estimate,
        "trained_weights": _adapter_size(folder),
        "first_step_s": ran.seconds_until(ends[0]),
        "phases_s": phases,
        "total_s": ran.seconds_until(saved),
        "losses": [round(loss, 4) for loss in losses],
    }


def write_model(shape: str, work: Path, crowd: Crowd) -> None:
    if not (work / shape / "tokenizer.json").is_file():
        (work / shape).mkdir(exist_ok=True)
        room = ROOM.get(shape, math.inf) / 2
        writer = image_workload if shape in image_workload.SHAPES else workload
        crowd.run([sys.executable, writer.__file__, shape, "."], work / shape, dict(os.environ), room)


def inputs_for(case: str, trained: str, source: Path | None, work: Path) -> tuple[str, Path]:
    """The model, and a file of tokenised rows, which every arm takes as they are."""
    shape, arms = CASES[case]
    if shape in image_workload.SHAPES:
        image_workload.write_examples(work / f"{case}.jsonl")
        return str(work / shape), work / f"{case}.jsonl"
    if shape:
        workload.write_examples(work / f"{case}.jsonl", arms[0].work, workload.SHAPES[shape]["vocab_size"])
        return str(work / shape), work / f"{case}.jsonl"
    from nbfinetune import Recipe
    from nbfinetune.data.prepare import prepare
    from nbfinetune.data.store.rows import Rows
    from nbfinetune.plan.hub import fetch_model

    folder = Path(tempfile.mkdtemp(dir=work))
    prepare(
        Recipe(model=trained, data=str(source)),
        fetch_model(trained).tokenizer,
        folder,
        workload.MAX_LENGTH,
    )
    rows = Rows(folder / "train.arrow")
    lines = (json.dumps({key: ids.tolist() for key, ids in rows[n].items()}) + "\n" for n in range(len(rows)))
    (folder / "rows.jsonl").write_text("".join(lines))
    return trained, folder / "rows.jsonl"


def print_table(results: list[dict[str, Any]]) -> None:
    print(
        "| case | arm | tokens/s | ratio | mean tokens/s | peak GiB | estimate | trained weights "
        "| first step, s | total, s | first and last loss | losses 1 to 8, off by |"
    )
    print("|---" * 12 + "|")
    for result in results:
        first = next(other for other in results if other["case"] == result["case"])
        cells = [result["case"], result["arm"], f"{result['tokens_per_s']:,}"]
        cells += [f"{result['tokens_per_s'] / first['tokens_per_s']:.2f}", f"{result['mean_tokens_per_s']:,}"]
        cells += [
            result[key] for key in ("peak_gib", "estimate_gib", "trained_weights", "first_step_s", "total_s")
        ]
        cells.append(", ".join(f"{result['losses'][step]:.3f}" for step in (0, -1)))
        pairs = zip(result["losses"][:8], first["losses"], strict=False)
        cells.append(f"{max(abs(own / other - 1) for own, other in pairs):.2%}")
        print("| " + " | ".join(map(str, cells)) + " |")


def run_case(case: str, options: argparse.Namespace, work: Path, crowd: Crowd, model: Future) -> list[Any]:
    """Each arm's figures, or None if it failed."""
    model.result()
    inputs = inputs_for(case, options.model, options.data and options.data.absolute(), work)

    def run_arm(arm: Arm) -> dict[str, Any] | None:
        caches = work / f"kernels-{arm.tool.rpartition(':')[2]}"
        if case == "cold" or (options.cold and not arm.max_memory):
            caches = Path(tempfile.mkdtemp(dir=work))
        try:
            result = {"case": case, "arm": str(arm)} | measure(arm, case, *inputs, caches, crowd)
        except (RuntimeError, AssertionError) as error:
            print(f"{case}, {arm} failed:\n{error}", file=sys.stderr)
            return None
        print(f"{case}, {arm}: {result['tokens_per_s']:,} tokens/s", file=sys.stderr)
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps(result), file=file)
        return result

    arms = [arm for arm in CASES[case][1] if arm.tool.startswith(options.only)]
    with ThreadPoolExecutor(len(arms) + 1 if options.together else 1) as pool:
        results = list(pool.map(run_arm, [arm for arm in arms if arm.max_memory != AS_THE_FIRST]))
    capped = next((arm for arm in arms if arm.max_memory == AS_THE_FIRST), None)
    if capped and not options.only and all(results[:2]) and results[1]["peak_gib"] > results[0]["peak_gib"]:
        results.append(run_arm(replace(capped, max_memory=f"{results[0]['peak_gib']}GiB")))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, help="the data of the cases cpu and trained")
    parser.add_argument("--model", default=TRAINED_MODEL, help="their model: a hub id, or an absolute path")
    parser.add_argument("--only", default="", help="just the arms whose tool starts with this")
    parser.add_argument("--cold", action="store_true", help="start each arm with no compiled kernels")
    parser.add_argument("--work", type=Path, help="a folder that keeps models and kernels for the next call")
    parser.add_argument("--json", type=Path, help="a file to append each arm's figures and losses to")
    parser.add_argument("--together", type=float, default=0, metavar="GIB", help="the GPU memory to fill")
    options = parser.parse_args()
    on_shapes = [case for case, (shape, _) in CASES.items() if shape]
    cases = options.cases or [case for case in on_shapes if case != "tiny-images"]
    if set(cases) - set(CASES if options.data else on_shapes):
        parser.error(f"the cases are {', '.join(CASES)}; cpu and trained need --data")
    crowd, results, threads = Crowd(options.together), [], 2 * len(cases) if options.together else 1
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(threads) as pool:
        work, models, running = (options.work or Path(scratch)).resolve(), {}, []
        work.mkdir(exist_ok=True)
        for number, case in enumerate(cases):
            if (shape := CASES[case][0]) not in models:
                models[shape] = pool.submit(write_model, shape, work, crowd) if shape else pool.submit(bool)
            running.append(pool.submit(run_case, case, options, work, crowd, models[shape]))
            is_last = shape not in (CASES[later][0] for later in cases[number + 1 :])
            if shape and is_last and not (options.work or options.together):
                pool.submit(shutil.rmtree, work / shape)  # together they take over 100 GB
        results = [result for each in running for result in each.result()]
    print_table(list(filter(None, results)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
