"""Claims GPUs for an attempt, and samples what the machine is doing."""

import os
import socket
import time
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from nbfinetune.plan.hardware import nvidia
from nbfinetune.plan.hardware.amd import AmdCard
from nbfinetune.plan.hardware.placement import Gpu, Placement
from nbfinetune.plan.memory.usage import GIB
from nbfinetune.recipe import Compute
from nbfinetune.runs.files import hold_lock, is_locked
from nbfinetune.runs.home import private_folder
from nbfinetune.supervisor.nodes import Node
from nbfinetune.system import loopback_interface, usable_cores


def claim_gpus(placement: Placement) -> list[Gpu] | None:
    """The emptiest GPUs that no other run holds, ours until this process ends. None if too few are free."""
    locks = private_folder("locks")
    # All or nothing, one run at a time: two runs must not each hold half of what they need.
    turn = hold_lock(locks / f"{socket.gethostname()}.lock")
    try:
        free = [gpu for gpu in placement.candidates if not is_locked(locks / f"{gpu.uuid}.lock")]
        if len(free) < placement.ranks:
            return None
        chosen = sorted(free, key=lambda gpu: -(gpu.free_bytes // GIB))[: placement.ranks]
        for gpu in chosen:
            hold_lock(locks / f"{gpu.uuid}.lock")
        return [gpu for gpu in free if gpu in chosen]
    finally:
        os.close(turn)


def gpus_for(compute: Compute, placement: Placement) -> list[Gpu]:
    """Empty while other runs hold them. Named GPUs are taken even if another run is on them."""
    claimed = claim_gpus(placement)
    return placement.candidates if isinstance(compute.gpus, list) else claimed or []


def _traffic() -> tuple[float, int, int]:
    """The time, and the bytes that the whole node has moved on its disks and on its network."""
    disk = network = 0
    with suppress(OSError, NotImplementedError):  # a sandbox may have no counters
        links = psutil.net_io_counters(pernic=True)
        links.pop(loopback_interface(), None)
        network = sum(link.bytes_sent + link.bytes_recv for link in links.values())
        disks = psutil.disk_io_counters()
        disk = disks.read_bytes + disks.write_bytes if disks else 0
    return time.monotonic(), disk, network


class Sampler:
    def __init__(self, gpus: list[Gpu], node: Node) -> None:
        self._gpus = [(gpu.index, gpu.amd_card or pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)) for gpu in gpus]
        self._node = node
        self._traffic = _traffic() if node.name else None
        self._known: dict[int, psutil.Process] = {}  # CPU use is measured since the object's last call
        self._cores = usable_cores()

    def sample(self, pids: list[int]) -> dict[str, Any]:
        """The CPU and memory use of these processes, and the whole use of our GPUs."""
        cpu = memory = 0.0
        for pid in pids:
            with suppress(psutil.Error):
                process = self._known.setdefault(pid, psutil.Process(pid))
                cpu += process.cpu_percent()
                memory += process.memory_info().rss
        return {
            # With no process left to measure there is no number, which is not 0.
            "cpu_percent": round(min(cpu / self._cores, 100), 1) if memory else None,
            "memory_gib": round(memory / GIB, 3) if memory else None,
            "gpus": [self._sample_gpu(index, handle) for index, handle in self._gpus],
            **self._sample_node(),
        }

    def _sample_node(self) -> dict[str, Any]:
        if self._traffic is None:
            return {}
        before, self._traffic = self._traffic, _traffic()
        seconds, *moved = (now - then for now, then in zip(self._traffic, before, strict=True))
        disk, network = (round(max(amount, 0) / 2**20 / max(seconds, 0.1), 2) for amount in moved)
        rates = {"disk_mib_per_second": disk, "network_mib_per_second": network}
        return {"node": self._node.index, "host": self._node.name, **rates}

    @staticmethod
    def _sample_gpu(index: int, handle: object) -> dict[str, Any]:
        sample: dict[str, Any] = {"index": index, "utilization": None, "memory_gib": None, "total_gib": None}
        if isinstance(handle, AmdCard):
            used, total = (round(amount / GIB, 2) for amount in handle.memory())
            return sample | {"utilization": handle.utilization(), "memory_gib": used, "total_gib": total}
        with suppress(pynvml.NVMLError):  # a MIG slice, for one, reports no utilisation
            whole, free = nvidia.memory(handle)
            sample |= {"memory_gib": round((whole - free) / GIB, 2), "total_gib": round(whole / GIB, 2)}
            sample["utilization"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return sample
