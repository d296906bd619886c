"""Where the `fast` step's time goes on the GPU, kernel by kernel, on the reference workload.

python benchmarks/profile_step.py [SHAPE]
"""

import sys
import time

import numpy as np
import torch
import workload
from peft import LoraConfig, get_peft_model

from nbfinetune.worker.fast import kernels
from nbfinetune.worker.fast.model import FlatModel
from nbfinetune.worker.fast.piece import Piece

GPU = torch.device("cuda")


def build(shape: str) -> FlatModel:
    model = get_peft_model(workload.random_model(shape), LoraConfig(r=16, target_modules=workload.TARGETS))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)  # products with zeros draw less power, and so run faster
    return FlatModel(model, kernels, torch.bfloat16, GPU)


def timed_steps() -> list[list[dict]]:
    rows = [{key: np.array(ids) for key, ids in row.items()} for row in workload.examples()]
    size = workload.ROWS_PER_STEP
    return [rows[step * size :][:size] for step in range(workload.WARMUP, workload.STEPS)]


def run(model: FlatModel, steps: list[list[dict]]) -> tuple[float, float]:
    """Milliseconds a step: in all, and until the host had launched everything."""
    total = host = 0.0
    for rows in steps:
        torch.cuda.synchronize()
        began = time.perf_counter()
        model.take_adapters()
        loss = model(Piece.of(rows, GPU), 8192, 1e-4)
        host += time.perf_counter() - began
        loss.item()
        total += time.perf_counter() - began
    return total / len(steps) * 1000, host / len(steps) * 1000


def profile(model: FlatModel, steps: list[list[dict]]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run(model, steps)
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    print(f"GPU: {sum(event.device_time_total for event in events) / len(steps) / 1000:.1f} ms a step")
    for event in events[:45]:
        milliseconds = event.device_time_total / len(steps) / 1000
        print(f"{milliseconds:7.2f} ms {event.count / len(steps):6.1f} calls  {event.key[:70]}")


if __name__ == "__main__":
    flat, every = build(sys.argv[1] if sys.argv[1:] else "3b"), timed_steps()
    run(flat, every)
    tokens = sum(len(row["input_ids"]) for rows in every for row in rows) / len(every)
    print("{:.0f} tokens a step; {:.1f} ms, of which the host needs {:.1f}".format(tokens, *run(flat, every)))
    profile(flat, every)
