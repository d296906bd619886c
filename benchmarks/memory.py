"""Measures each setting's peak memory, and prints it beside the Plan's estimate.

    python benchmarks/memory.py                      nine settings on a GPU, and three under a cap
    python benchmarks/memory.py 3b-lora 8b-qlora     some of them
    python benchmarks/memory.py --cpu                the same on the CPU, with a small model

The exit status is 1 if an estimate is off by over 10%, or if a setting was said to fit and did not.

To spare GPU time a run has two steps: the workload's heaviest, once before and once after the optimizer
has its state. The models are made once, on the GPU, and runs go side by side where the
estimates say that they fit, since imports and saving take longer than the steps.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import workload

import nbfinetune
from nbfinetune.api.estimate import estimate_with
from nbfinetune.plan.fit import MARGIN
from nbfinetune.plan.hardware.placement import visible_gpus
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe.load import load_recipe
from nbfinetune.runs.events import History
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder

HERE = Path(__file__).absolute().parent
QLORA, FULL, TRL = {"load_in_4bit": True}, {"lora": False}, {"engine": "trl"}
RECOMPUTING = {"train.gradient_checkpointing": True}
SETTINGS: dict[str, dict[str, Any]] = {
    "1b-lora": {},
    "1b-qlora": QLORA,
    "1b-full": FULL,
    "1b-lora-trl": TRL | RECOMPUTING,
    "3b-lora": {},
    "3b-qlora": QLORA,
    "3b-full": FULL | {"train.optim": "adamw_8bit"},
    "8b-lora": {},
    "8b-qlora": QLORA,
    # A cap just above what is said to be enough stands for a small GPU: these must not run out.
    "1b-full-capped": FULL,
    "3b-lora-capped": {},
    "8b-qlora-capped": QLORA,
}
ON_CPU = {"small-lora": {}, "small-qlora": QLORA, "small-full": FULL, "small-lora-trl": TRL | RECOMPUTING}


def write_heaviest_step(path: Path, longest: int) -> None:
    rows, size = workload.examples(), workload.ROWS_PER_STEP
    steps = [rows[start : start + size] for start in range(0, len(rows), size)]
    heaviest = max(steps, key=lambda step: sum(len(row["input_ids"]) for row in step))
    cut = [{key: ids[-longest:] for key, ids in row.items()} for row in heaviest]
    workload.write_rows(path, cut)


def recipe_of(name: str, changes: dict[str, Any], work: Path, cpu: bool) -> nbfinetune.Recipe:
    train = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    # Named, the GPU is shared, and no run waits for another's lock.
    keys = {"model": work / name.split("-")[0], "data": work / "rows.jsonl", "train": train}
    return load_recipe(keys, {"compute.gpus": 0 if cpu else [0], **changes})


def estimated(name: str, recipe: nbfinetune.Recipe, facts: dict[str, Any]) -> tuple[nbfinetune.Recipe, Any]:
    if name.endswith("-capped"):
        least = estimate_with(recipe, facts)._fit.memory.least
        recipe = load_recipe(recipe, {"compute.max_memory": int(least * MARGIN) + 2**20})
    return recipe, estimate_with(recipe, facts)


def highest_resident_set(folder: RunFolder) -> float:
    """Of the run's rank so far, in GiB. Linux keeps it, where a sample each second misses the peak."""
    with suppress(OSError, psutil.Error):
        claim = read_json(folder.attempt(1).claim)
        for child in psutil.Process(claim["pid"]).children() if claim else []:
            if "nbfinetune.process.rank" in child.cmdline():
                found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{child.pid}/status").read_text())
                return round(int(found[1]) / 2**20, 3) if found else 0
    return 0


def peak_of(run: nbfinetune.Run) -> float | None:
    """Returns once the last step is logged: writing the checkpoint can take longer than all else."""
    history, resident = History(RunFolder(run.folder)), 0.0
    while run.status in ("queued", "running") and history.step < 2:
        time.sleep(0.1)
        history.update()
        resident = max(resident, highest_resident_set(history.folder))
    error = run.error
    run.stop(force=True)
    history.update()
    if 2 not in history.rows:
        print(f"{run.name}: {error}", file=sys.stderr)
        return None
    return history.rows[2].get("peak_memory_gib") or resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=", ".join(SETTINGS))
    parser.add_argument("--cpu", action="store_true", help="memory is then the highest resident set (Linux)")
    parser.add_argument("--work", type=Path, help="a folder that keeps the models for the next call")
    options = parser.parse_args()
    known = ON_CPU if options.cpu else SETTINGS
    if set(names := options.settings or list(known)) - known.keys():
        parser.error(f"the settings are {', '.join(known)}")
    if not (options.cpu or visible_gpus()):
        parser.error("there is no GPU here; --cpu runs without one")
    room, wrong = 0 if options.cpu else 0.8 * visible_gpus()[0].free_bytes / 2**30, False
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).absolute()
        work.mkdir(exist_ok=True)
        os.environ |= {"NBFINETUNE_HOME": f"{scratch}/home", "NBFINETUNE_TRACKING": "off"}
        write_heaviest_step(work / "rows.jsonl", 256 if options.cpu else workload.MAX_LENGTH)
        shapes = [
            shape
            for shape in {n.split("-")[0] for n in names}
            if not (work / shape / "tokenizer.json").exists()
        ]
        for maker in [subprocess.Popen([sys.executable, HERE / "workload.py", s, work / s]) for s in shapes]:
            maker.wait()
        recipes = {name: recipe_of(name, known[name], work, options.cpu) for name in names}
        facts = vars(nbfinetune.preview(recipes[names[0]], limit=0))
        waiting = [(name, *estimated(name, recipe, facts)) for name, recipe in recipes.items()]
        print("| Setting | Said | Estimate, GiB | Measured, GiB | Off by |\n|---|---|---|---|---|")
        while waiting:
            going, used = [], 0.0
            for one in list(waiting):
                if not going or used + (one[2].gpu_memory_gib or 0) + 1 <= room:
                    used += (one[2].gpu_memory_gib or 0) + 1
                    going.append((nbfinetune.finetune(one[1], one[0]), one[2]))
                    waiting.remove(one)
            with ThreadPoolExecutor(len(going)) as threads:
                peaks = list(threads.map(peak_of, [run for run, _ in going]))
            for (run, said), peak in zip(going, peaks, strict=True):
                plan = Plan.read(RunFolder(run.folder))
                estimate = plan.memory_gib["peak"] if plan and plan.memory_gib else None
                off = estimate / peak - 1 if estimate and peak else None
                wrong |= abs(off) > 0.1 if off is not None else bool(said.fits)
                verdict = {True: "fits", False: "does not fit", None: "may not fit"}[said.fits]
                cells = [run.name, verdict, estimate, peak or "failed", "" if off is None else f"{off:+.1%}"]
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    sys.exit(wrong)


if __name__ == "__main__":
    main()
