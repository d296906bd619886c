"""The process group, and what the ranks agree on through it."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist


def open_store(timeout: timedelta) -> dist.TCPStore:
    """Where the ranks meet. Rank 0 serves it, on the socket that the supervisor has bound."""
    listening = os.environ.pop("NBFINETUNE_STORE_FD", None)
    return dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        int(os.environ["WORLD_SIZE"]),
        is_master=os.environ["RANK"] == "0",
        timeout=timeout,
        master_listen_fd=int(listening) if listening else None,
    )


def limit_gpu_memory(device: torch.device, cap: int | None) -> None:
    if cap:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(cap / total, 1.0), device)


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    device: torch.device
    _on_host: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, device_type: str, timeout: timedelta) -> Self:
        """Accelerate finds the group made, and uses it."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        on_gpu = device_type == "cuda"
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(device)
        if "MASTER_ADDR" not in os.environ:
            return cls(rank, size, device)
        store = open_store(timeout)
        backend, device_id = ("nccl", device) if on_gpu else ("gloo", None)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id
        )
        # Agreeing over NCCL would make the host wait for the GPU at every step.
        return cls(rank, size, device, dist.new_group(backend="gloo", timeout=timeout))

    def sum(self, *values: float) -> list[float]:
        """Each value, added up over the ranks. It is a barrier too."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self._on_host is not None:
            dist.all_reduce(totals, group=self._on_host)
        return totals.tolist()

    def barrier(self) -> None:
        self.sum(0)
