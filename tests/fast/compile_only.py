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

from nbfinetune.inference import slot_kernels
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import (
    attention_kernels,
    experts,
    kernel_attention,
    kernels,
    plain,
    token_kernels,
)
from nbfinetune.train.engines.fast.batch import PackedBatch
from tests import tiny
from tests.fast.reference import adapted, random_rows
from tests.fast.step import Step

shared, run, capability = {}, JITFunction.run, int(sys.argv[1])


def compile_only(kernel, *arguments, warmup, **options):
    size = run(kernel, *arguments, warmup=True, **options).metadata.shared
    shared[kernel.__name__] = max(size, shared.get(kernel.__name__, 0))


def leaf(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


JITFunction.run = compile_only
attention_kernels._generation = lambda _: divmod(capability, 10)
early = {"launch_pdl": True} if capability >= 90 else {}
slot_kernels.early_launch = token_kernels.early_launch = lambda _: early
token_kernels._processors = lambda _: 132 * (capability == 90)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)
model = adapted(tiny.build_model(head_dim=128, intermediate_size=256).bfloat16(), {"r": 16})
(step := Step(model, kernels, torch.bfloat16)).run(random_rows())
with torch.no_grad():
    step.decoder.token_step().hidden(torch.arange(3), torch.arange(3), lambda _, q, *__: q)

batch = PackedBatch.of_lengths([16], Device())
keys, values, gates = leaf(16, 32, 128), leaf(16, 32, 128), (leaf(16, 32, dtype=torch.float32), leaf(16, 32))
wide = [leaf(1, heads, 16, 256) for heads in (8, 4, 4)]
routes, gating = experts._routes(torch.zeros(4, 4, dtype=torch.int64), 2), plain.Gating(False, 1.702, 7.0)
gate_up, active, weights = leaf(16, 5760), leaf(16, 2880), leaf(4, 4)
kernels.gate_experts(gate_up, gate_up, leaf(2, 5760), routes, weights, gating)
kernels.gate_experts_backward(active, active, gate_up, routes, weights, gating)
kernels.sum_experts(active, active, routes)
kernels.cross_entropy(gate_up, batch.targets, 1.0, 1.0, 30.0)
for dim, window, sinks in ((128, None, None), (256, 1024, leaf(8))):
    new = (leaf(2, heads, dim) for heads in (8, 2, 2))
    slot_kernels.attend(*new, torch.arange(3), batch.positions, window, 0.1, sinks)
slot_kernels.draw(leaf(2, 9000), *torch.ones(2, 2))
if capability >= 89:
    kernels.to_fp8(gate_up)
for result in (
    kernels.finish_heads(
        leaf(16, 8, 256), plain.HeadSteps(torch.ones(256), 1e-6, 1.0, (torch.ones(16, 32),) * 2)
    ),
    kernels.finish_heads(values, plain.HeadSteps(eps=1e-6), values),
    kernels.delta_rule(keys, values, *gates, batch),
    kernels.convolve(leaf(16, 8192), leaf(8192, 4).detach(), batch.positions, True),
    kernel_attention.attend(kernels, batch, *(leaf(1, n, 16, 512) for n in (8, 2, 2)), None, 1.0, None),
    kernel_attention.attend(kernels, batch, *wide, 1024, None, leaf(8).detach()),
):
    if result is not None:
        result.sum().backward()
print(json.dumps(shared))
