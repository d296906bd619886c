"""NVIDIA GPUs, as the driver's NVML library reports them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from nbfinetune.system import free_host_memory

ROOT = Path("/")
_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"  # on the PCI bus


class DriverError(Exception):
    """The machine has an NVIDIA GPU, and its driver does not say enough to use it."""


@dataclass(frozen=True)
class Device:
    """A whole GPU, or a MIG instance of one."""

    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int]


def visible_devices() -> list[Device]:
    """Those that CUDA_VISIBLE_DEVICES leaves to this process. Raises DriverError."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    words = None if allowed is None else [word.strip() for word in allowed.split(",")]
    if words and not (words[0].isdigit() or words[0].startswith(("GPU-", "MIG-"))):
        return []  # "" and -1 are the usual ways to ask for the CPU
    try:
        pynvml.nvmlInit()
        return [_describe(handle, card) for handle, card in (_named(words) if words else _all())]
    except pynvml.NVMLError as error:
        # A cluster's CPU nodes often have the library, and many desktops a card with no driver.
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and not (ROOT / "dev/nvidiactl").exists():
            return []
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_card():
            return []
        raise DriverError(str(error)) from None


def memory(handle: object) -> tuple[int, int]:
    """Bytes in all, and free."""
    with suppress(pynvml.NVMLError_NotSupported):
        if (said := pynvml.nvmlDeviceGetMemoryInfo(handle)).total:
            return said.total, said.free
    return psutil.virtual_memory().total, free_host_memory()  # it shares the host's, as in a DGX Spark


def _has_card() -> bool:
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def _cards() -> list[object | pynvml.NVMLError]:
    """In CUDA's numbering. A card that has failed is its error, which counts only if it is wanted."""
    cards: list[object] = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            cards.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError_NoPermission:
            continue  # another job's
        except pynvml.NVMLError as error:
            cards.append(error)
    return cards


def _parts(card: object) -> list[object]:
    """Its MIG instances, or itself. In a container, a card in MIG mode refuses to tell its own memory."""
    if isinstance(card, pynvml.NVMLError):
        raise card
    try:
        if pynvml.nvmlDeviceGetMigMode(card)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return [card]
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return [card]
    instances = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return instances


def _no_instance() -> DriverError:
    return DriverError("the GPU is in MIG mode, and has no instance that this process may use")


def _all() -> list[tuple[object, object]]:
    """Each device's handle, with its card's."""
    cards = _cards()
    found = [(part, card) for card in cards for part in _parts(card)]
    if cards and not found:
        raise _no_instance()
    return found


def _named(words: list[str]) -> list[tuple[object, object]]:
    cards = _cards()
    found: list[tuple[object, object]] = []
    for word in words:
        if word.startswith("MIG-"):
            instance = pynvml.nvmlDeviceGetHandleByUUID(word)
            found.append((instance, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)))
        elif (card := _card(word, cards)) is None:
            break  # as CUDA does at an entry that names no GPU
        elif parts := _parts(card):
            found.append((parts[0], card))
        else:
            raise _no_instance()
    return found


def _card(word: str, cards: list[object]) -> object | None:
    if word.isdigit():
        return cards[int(word)] if int(word) < len(cards) else None
    failed = [card for card in cards if isinstance(card, pynvml.NVMLError)]
    sound = (card for card in cards if not isinstance(card, pynvml.NVMLError))
    named = (card for card in sound if word and pynvml.nvmlDeviceGetUUID(card).startswith(word))
    return next(named, failed[0] if failed else None)


def _describe(handle: object, card: object) -> Device:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Device(uuid, name, *memory(handle), (major, minor))
