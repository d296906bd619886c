"""The process group, and what the ranks agree on through it."""

import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nbfinetune.progress import Progress
from nbfinetune.train.device import Device

T = TypeVar("T")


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


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    device: Device
    _on_host: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, device_type: str, timeout: timedelta) -> Self:
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        device = Device.named(device_type)
        if "MASTER_ADDR" not in os.environ:
            return cls(rank, size, device)
        store = open_store(timeout)
        device_id = device.torch_device if device.on_gpu else None
        dist.init_process_group(
            device.backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id
        )
        # Agreeing over NCCL would make the host wait for the GPU at every step.
        return cls(rank, size, device, dist.new_group(backend="gloo", timeout=timeout))

    def sum(self, *values: float) -> list[float]:
        """Each value, added up over the ranks. It is a barrier too."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self._on_host is not None:
            dist.all_reduce(totals, group=self._on_host)
        return totals.tolist()

    def sum_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each, added up over the ranks, in fp32. They stay on the device, and the host does not wait."""
        if self.size == 1:
            return {name: tensor.float() for name, tensor in tensors.items()}
        names = sorted(tensors)
        totals = torch.cat([tensors[name].float().flatten() for name in names])
        dist.all_reduce(totals)
        parts = dict(zip(names, totals.split([tensors[name].numel() for name in names]), strict=True))
        return {name: parts[name].view_as(tensor) for name, tensor in tensors.items()}

    def gather(self, value: float) -> list[float]:
        """Every rank's value."""
        return self.sum(*(value if rank == self.rank else 0 for rank in range(self.size)))

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's. The others may take long, and waiting for them is not taken for a hang."""
        if self.size == 1:
            return [value]
        arrived = dist.all_reduce(torch.zeros(1), group=self._on_host, async_op=True)
        while not arrived.is_completed():
            Progress.steps += 1
            time.sleep(0.005)
        arrived.wait()
        every: list[Any] = [None] * self.size
        dist.all_gather_object(every, value, group=self._on_host)
        return every

    def barrier(self) -> None:
        self.sum(0)
