"""Runs a pass as a CUDA graph. Launching a token's kernels one by one takes far longer than running them."""

import functools
import os
import warnings
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from nbfinetune.plan.fast_support import AMPERE
from nbfinetune.plan.hardware.compiler import triton_obstacle


def uses_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("NBFINETUNE_CUDA_GRAPHS") != "0"


def kernels_for(device: torch.device) -> ModuleType | None:
    return _kernels(device) if uses_graphs(device) else None


@functools.cache
def _kernels(device: torch.device) -> ModuleType | None:
    if triton_obstacle() or torch.cuda.get_device_capability(device) < AMPERE:
        return None
    return import_module("nbfinetune.inference.slot_kernels")


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for what the GPU has yet to do."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _watched(run: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Also says whether the host has waited for the GPU, which a graph cannot do."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return result, any("called a synchronizing" in str(each.message) for each in caught)


def _recorded(run: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """Nothing runs until the function is called. Each call fills the tensor."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's threads go on meanwhile
        result = run()
    return graph.replay, result


class Graphs:
    """One for each shape of input. A graph keeps addresses: `clear` when a tensor that it reads has moved."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[torch.Size, tuple[Tensor, Callable[[], None], Tensor]] = {}

    def run(self, function: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        """`given` is on the host. The next call overwrites the result."""
        if given.shape in self._graphs:
            inputs, replay, result = self._graphs[given.shape]
            inputs.copy_(given.pin_memory() if inputs.is_cuda else given, non_blocking=True)
            replay()
            return result
        inputs = given.to(self._device)
        result, has_waited = _watched(lambda: function(inputs))  # it also compiles the kernels
        if not has_waited:
            self._graphs[given.shape] = inputs, *_recorded(lambda: function(inputs))
        return result

    def clear(self) -> None:
        self._graphs.clear()
