"""The GPUs of this machine, and how many ranks a recipe gets. Asks the driver, so CUDA is never started."""

import os
from dataclasses import dataclass

import pynvml

from nbfinetune.errors import InputError
from nbfinetune.recipe import Compute


@dataclass(frozen=True)
class Gpu:
    index: int
    """Its place among the GPUs that this process may use, as a recipe names it."""
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int]


def _describe(index: int, handle: object) -> Gpu:
    is_slice = pynvml.nvmlDeviceIsMigDeviceHandle(handle)
    card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Gpu(index, uuid, name, memory.total, memory.free, (major, minor))


def _handle(word: str, cards: list[object]) -> object | None:
    if word.isdigit():
        return cards[int(word)] if int(word) < len(cards) else None
    if word.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(word)
    return next((card for card in cards if word and pynvml.nvmlDeviceGetUUID(card).startswith(word)), None)


def visible_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves to this process."""
    try:
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards)))))
        gpus: list[Gpu] = []
        for word in allowed.split(","):
            if (handle := _handle(word.strip(), cards)) is None:
                break  # as CUDA does at an entry that names no GPU
            gpus.append(_describe(len(gpus), handle))
    except pynvml.NVMLError:
        return []
    return gpus


@dataclass(frozen=True)
class Placement:
    ranks: int
    candidates: list[Gpu]
    """The GPUs from which the ranks get one each; empty for a run on the CPU."""

    @property
    def on_gpu(self) -> bool:
        return bool(self.candidates)


def place(compute: Compute, gpus: list[Gpu]) -> Placement:
    asked = compute.gpus
    if asked is None:
        asked = 1 if gpus and compute.processes is None else 0
    if not asked:
        return Placement(compute.processes or 1, [])
    count = len(asked) if isinstance(asked, list) else asked
    if compute.processes not in (None, count):
        raise InputError("compute.processes: each GPU gets one rank. Remove it, or set `gpus: 0`.")
    if not gpus:
        raise InputError(
            f"compute.gpus: asked for {asked}, but this machine has no NVIDIA GPU that may be used. "
            f"To train on the CPU set `gpus: 0` (and `processes: {count}` for as many ranks)."
        )
    have = f"this machine has {len(gpus)}: " + ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus)
    if isinstance(asked, list):
        if max(asked) >= len(gpus):
            raise InputError(f"compute.gpus: there is no GPU {max(asked)}; {have}. Choose among those.")
        return Placement(count, [gpus[index] for index in asked])
    if count > len(gpus):
        raise InputError(f"compute.gpus: asked for {count}, but {have}. Ask for {len(gpus)} or fewer.")
    return Placement(count, gpus)
