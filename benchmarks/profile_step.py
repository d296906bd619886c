"""Where the `fast` step's time goes on the GPU, kernel by kernel, on the reference workload.

python benchmarks/profile_step.py [SHAPE [sft | 16k]] [--fp8]
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import workload
from peft import LoraConfig, get_peft_model

from nbfinetune.model.loading import trainables_in_fp32
from nbfinetune.model.lora_targets import Targets
from nbfinetune.plan.fast_support import fuses
from nbfinetune.plan.memory.budget import Savings
from nbfinetune.recipe import Lora
from nbfinetune.train.device import Gpu
from nbfinetune.train.engines.fast import kernels
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.fused import FusedDecoder
from nbfinetune.train.engines.fast.head import Head
from nbfinetune.train.engines.fast.stock import StockDecoder
from nbfinetune.train.strategies.replicated import one_gradient_buffer

Step = Callable[[list[dict]], None]


def with_adapter(model: Any, shape: str) -> Any:
    targets = Targets.of(model, Lora(target_modules=workload.targets(shape)))
    model = trainables_in_fp32(get_peft_model(model, LoraConfig(r=16, **asdict(targets)))).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)  # products with zeros draw less power, and so run faster
    return model


def build(shape: str, fp8: bool = False) -> Step:
    model = with_adapter(workload.random_model(shape), shape)
    fused, gpu = fuses(workload.SHAPES[shape]), Gpu(0)
    decoder = (FusedDecoder if fused else StockDecoder)(model, kernels, torch.bfloat16, gpu, fp8=fp8)
    one_gradient_buffer([parameter for parameter in model.parameters() if parameter.requires_grad])

    def step(rows: list[dict]) -> None:
        decoder.take_adapters()
        batch = PackedBatch.of(rows, gpu)
        with torch.autocast("cuda", torch.bfloat16, enabled=not fused):
            hidden = decoder(batch, Savings()).bfloat16()
        head = Head.of(model.config, kernels, batch.targets, 8192)
        with torch.autograd.set_multithreading_enabled(False):
            head.cross_entropy(hidden, model.lm_head.weight, 1e-4)[0].backward()

    return step


def steps_of(shape: str, work: str) -> list[list[dict]]:
    examples = workload.examples(work, workload.SHAPES[shape]["vocab_size"])
    size = 1 if work in workload.LONG_ROWS else workload.ROWS_PER_STEP
    rows = [{key: np.array(ids) for key, ids in row.items()} for row in examples]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def run(step: Step, steps: list[list[dict]]) -> float:
    """Milliseconds a step, with the host running ahead as it does in training."""
    began = time.perf_counter()
    for rows in steps:
        step(rows)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / len(steps) * 1000


def kind_of(event: Any) -> str:
    """Our own kernels by name. cuBLAS has dozens, of which the adapters' take under 70 microseconds."""
    if "GroupProblemShape" in event.key:
        return f"grouped products, {'large' if event.device_time > 250 else 'thin'}"
    if event.key.startswith("_") and "cutlass" not in event.key:
        return event.key
    if re.search("nvjet|gemm|splitK|cutlass", event.key):
        return "large products" if event.device_time > 70 else "thin products"
    return re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event.key)[:110]


def profile(step: Step, steps: list[list[dict]]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run(step, steps)
    times, counts = Counter[str](), Counter[str]()
    for event in profiler.key_averages():
        if event.device_time_total:
            times[kind_of(event)] += event.device_time_total / len(steps) / 1000
            counts[kind_of(event)] += event.count
    print(f"GPU: {times.total():.1f} ms a step, in {counts.total() // len(steps)} kernels")
    for kind, milliseconds in times.most_common(30):
        print(f"{milliseconds:7.2f} ms {counts[kind] // len(steps):5}  {kind}")


def report(step: Step, every: list[list[dict]]) -> None:
    run(step, every[:2])
    timed = every[workload.WARMUP :][: 10 if len(every[0]) > 1 else 2]
    tokens = sum(len(row["input_ids"]) for rows in timed for row in rows) / len(timed)
    # For a length that is new to it, cuBLAS chooses kernels, and may have to load them.
    print(f"{tokens:.0f} tokens a step: {run(step, timed):.1f} ms at first, {run(step, timed):.1f} ms again")
    short = [[{key: ids[-64:] for key, ids in row.items()} for row in timed[0]]] * 3
    print(f"The host: {min(run(step, short), run(step, short)):.1f} ms, which is a step of 64 tokens a row")
    profile(step, timed[:3])
    print(f"Peak: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", nargs="?", default="3b", choices=workload.SHAPES)
    parser.add_argument("work", nargs="?", default="sft", choices=["sft", "16k"])
    parser.add_argument("--fp8", action="store_true")
    options = parser.parse_args()
    report(build(options.shape, options.fp8), steps_of(options.shape, options.work))
