"""python -m tests.fast.compile_only CAPABILITY: the shared memory of each kernel, compiled for such a GPU.

It needs no GPU: Triton gets a stand-in for its driver, and nothing is launched.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nbfinetune.train.engines.fast import kernels
from tests import tiny
from tests.fast.reference import adapted, random_rows
from tests.fast.step import Step

shared, run = {}, JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    size = run(kernel, *arguments, warmup=True, **options).metadata.shared
    shared[kernel.__name__] = max(size, shared.get(kernel.__name__, 0))


JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
)
model = adapted(tiny.build_model(head_dim=128, intermediate_size=256).bfloat16(), {"r": 16})
Step(model, kernels, torch.bfloat16).run(random_rows())
print(json.dumps(shared))
