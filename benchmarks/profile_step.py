"""Where the `fast` step's time goes on the GPU, kernel by kernel, on the reference workload.

python benchmarks/profile_step.py [SHAPE]
"""

import re
import sys
import time
from collections import Counter
from typing import Any

import numpy as np
import torch
import workload
from peft import LoraConfig, get_peft_model

from nbfinetune.train.engines.fast import kernels
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.model import FlatModel

GPU = torch.device("cuda")


def build(shape: str) -> FlatModel:
    model = get_peft_model(workload.random_model(shape), LoraConfig(r=16, target_modules=workload.TARGETS))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)  # products with zeros draw less power, and so run faster
    return FlatModel(model, kernels, torch.bfloat16, GPU)


def steps_between(first: int, end: int) -> list[list[dict]]:
    rows = [{key: np.array(ids) for key, ids in row.items()} for row in workload.examples()]
    size = workload.ROWS_PER_STEP
    return [rows[step * size :][:size] for step in range(first, end)]


def run(model: FlatModel, steps: list[list[dict]]) -> float:
    """Milliseconds a step, with the host running ahead as it does in training."""
    began = time.perf_counter()
    for rows in steps:
        model.take_adapters()
        model(PackedBatch.of(rows, GPU), 8192, 1e-4)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / len(steps) * 1000


def kind_of(event: Any) -> str:
    """Our own kernels by name. cuBLAS has dozens, of which the adapters' take under 70 microseconds."""
    if event.key.startswith("_"):
        return event.key
    if re.search("nvjet|gemm|splitK", event.key):
        return "large products" if event.device_time > 70 else "thin products"
    return "other"


def profile(model: FlatModel, steps: list[list[dict]]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run(model, steps)
    events = profiler.key_averages()
    print(f"GPU: {sum(event.device_time_total for event in events) / len(steps) / 1000:.1f} ms a step")
    kinds: Counter[str] = Counter()
    for event in events:
        kinds[kind_of(event)] += event.device_time_total / len(steps) / 1000
    for kind, milliseconds in kinds.most_common():
        print(f"{milliseconds:7.2f} ms  {kind}")


if __name__ == "__main__":
    flat, timed = build(sys.argv[1] if sys.argv[1:] else "3b"), steps_between(workload.WARMUP, workload.STEPS)
    run(flat, steps_between(0, workload.WARMUP))
    tokens = sum(len(row["input_ids"]) for rows in timed for row in rows) / len(timed)
    # For a length that is new to it, cuBLAS chooses kernels, and may have to load them.
    print(f"{tokens:.0f} tokens a step: {run(flat, timed):.1f} ms at first, {run(flat, timed):.1f} ms again")
    profile(flat, timed)
