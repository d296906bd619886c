"""Holds the delta rule's kernels to plain torch, on the device that they will run on."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch

_LENGTHS = 150, 70  # several chunks, and rows that end inside one


@torch.enable_grad()
def delta_rule_error(
    rule: Callable[..., Tensor],
    keys: tuple[int, int],
    values: tuple[int, int],
    device: Device,
    dtype: torch.dtype,
) -> float:
    """The largest relative error in its result and gradients. `keys` and `values` are (heads, head_dim)."""
    batch, draw = PackedBatch.of_lengths(_LENGTHS, device), torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(sum(_LENGTHS), *shape, generator=draw).to(device.torch_device)

    qk = functional.normalize(random(2 * keys[0], keys[1]), dim=2).to(dtype)
    # A slow decay, or a fault in the state would fade before it showed.
    decay, beta = -0.02 * random(values[0]).sigmoid(), random(values[0]).sigmoid().to(dtype)
    inputs, incoming = (qk, random(*values).to(dtype), decay, beta), random(*values)

    def results(function: Callable[..., Tensor], *given: Tensor) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in given]
        result = function(*leaves, batch)
        return [result.detach(), *torch.autograd.grad(result, leaves, incoming.to(result.dtype))]

    pairs = zip(results(rule, *inputs), results(plain.delta_rule, *(x.float() for x in inputs)), strict=True)
    return torch.stack([(found - exact).norm() / exact.norm() for found, exact in pairs]).max().item()
