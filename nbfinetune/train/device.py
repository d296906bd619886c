"""The device that a rank computes on. Whatever differs between a CPU and a GPU is here."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from nbfinetune.system import free_host_memory

Download = Callable[[], tuple[list[float], float]]
"""Waits for the values. It also returns the seconds since they were ready."""


class Device:
    """The CPU."""

    on_gpu = False
    backend = "gloo"
    capability = (0, 0)
    torch_device = torch.device("cpu")

    @staticmethod
    def named(kind: str) -> "Device":
        return Gpu(int(os.environ.get("LOCAL_RANK", 0))) if kind == "cuda" else Device()

    def limit_memory(self, cap: int | None) -> None:
        """Only a GPU's allocator can be held to a limit."""

    def memory(self, ranks: int) -> tuple[int, int]:
        """The bytes that are free for this rank, and those that it holds."""
        return free_host_memory() // ranks, psutil.Process().memory_info().rss

    def metrics(self) -> dict[str, float]:
        return {}

    def empty_cache(self) -> None:
        pass

    def start_afresh(self) -> None:
        """Forgets what an earlier run in this process has used."""

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Integers, in one copy that the host does not wait for.

        Each starts on 16 bytes, or Triton would compile its kernels again.
        """
        starts = np.cumsum([0, *(len(array) + len(array) % 2 for array in arrays)]).tolist()
        staged = torch.empty(starts[-1], dtype=torch.int64, pin_memory=self.on_gpu)
        for start, array in zip(starts, arrays, strict=False):
            staged.numpy()[start : start + len(array)] = array
        uploaded = staged.to(self.torch_device, non_blocking=True)
        return [uploaded[start : start + len(array)] for start, array in zip(starts, arrays, strict=False)]

    def download(self, values: Tensor) -> Download:
        return lambda: (values.tolist(), 0.0)

    def offload(self, tensor: Tensor) -> Tensor:
        """A copy in the host's memory, which only this device may read: the host does not wait for it."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.on_gpu)
        return copy.copy_(tensor, non_blocking=True)

    def rng_state(self) -> dict[str, Any]:
        return {"cpu": torch.get_rng_state()}

    def set_rng_state(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["cpu"])

    @contextmanager
    def fork_rng(self, state: dict[str, Any] | None = None) -> Iterator[None]:
        """What is drawn inside, from `state` if one is given, does not shift what is drawn later."""
        before = self.rng_state()
        self.set_rng_state(state or before)
        try:
            yield
        finally:
            self.set_rng_state(before)


class Gpu(Device):
    on_gpu = True
    backend = "nccl"

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self._idle_stream: torch.cuda.Stream | None = None
        self.capability = torch.cuda.get_device_capability(index)
        torch.cuda.set_device(index)

    def limit_memory(self, cap: int | None) -> None:
        if cap:
            total = torch.cuda.get_device_properties(self.torch_device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(cap / total, 1.0), self.torch_device)

    def memory(self, ranks: int) -> tuple[int, int]:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()

    def metrics(self) -> dict[str, float]:
        return {"peak_memory_gib": round(torch.cuda.max_memory_allocated() / 2**30, 3)}

    def empty_cache(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def start_afresh(self) -> None:
        self.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def download(self, values: Tensor) -> Download:
        on_host = values.to("cpu", non_blocking=True)
        ready = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

        def wait() -> tuple[list[float], float]:
            ready.synchronize()
            self._idle_stream = self._idle_stream or torch.cuda.Stream()
            now = self._idle_stream.record_event(torch.cuda.Event(enable_timing=True))
            now.synchronize()
            return on_host.tolist(), max(ready.elapsed_time(now) / 1000, 0.0)

        return wait

    def rng_state(self) -> dict[str, Any]:
        return super().rng_state() | {"cuda": torch.cuda.get_rng_state()}

    def set_rng_state(self, state: dict[str, Any]) -> None:
        super().set_rng_state(state)
        own = state["cuda"]
        if isinstance(own, list):  # a checkpoint may have the states of all the node's GPUs
            own = own[self.torch_device.index % len(own)]
        torch.cuda.set_rng_state(own)
