"""Machines that the tests cannot have, through a mock of NVML that answers as their users report."""

import platform
from dataclasses import dataclass, field
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from nbfinetune import InputError
from nbfinetune.plan.hardware.placement import GPU_VARIABLES, expected_placement, showing_only, visible_gpus
from nbfinetune.recipe import Compute
from nbfinetune.runs.folder import RunFolder
from nbfinetune.supervisor.devices import Sampler
from nbfinetune.supervisor.nodes import Node
from nbfinetune.supervisor.workers import Ranks
from tests.training import start

GIB = 2**30


def fail(code):
    raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{code}"))


@dataclass(eq=False)
class Device:
    uuid: str
    memory: int | str = 80
    """In GiB, or the error that asking gives."""
    instances: dict[int, "Device"] | None = None
    """By slot, in MIG mode."""
    error: str | None = None
    card: "Device | None" = field(default=None, repr=False)


def in_mig_mode(**instances):
    card = Device("GPU-a", "NO_PERMISSION")  # as in a container
    card.instances = {int(slot[1:]): Device(uuid, 10, card=card) for slot, uuid in instances.items()}
    return card


@pytest.fixture
def machine(monkeypatch, tmp_path):
    for name in GPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("nbfinetune.plan.hardware.amd.ROOT", tmp_path)
    monkeypatch.setattr("nbfinetune.plan.hardware.nvidia.ROOT", tmp_path)

    def install(*cards, init=None, files=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        known = {each.uuid: each for card in cards for each in (card, *(card.instances or {}).values())}

        def memory(device):
            total = fail(device.memory) if isinstance(device.memory, str) else device.memory * GIB
            return SimpleNamespace(total=total, free=total // 2, used=total // 2)

        calls = {
            "GetCount": lambda: len(cards),
            "GetHandleByIndex": lambda index: (
                fail(cards[index].error) if cards[index].error else cards[index]
            ),
            "GetHandleByUUID": lambda uuid: known.get(uuid) or fail("NOT_FOUND"),
            "GetUUID": lambda device: device.uuid,
            "GetName": lambda device: "NVIDIA GPU",
            "GetMemoryInfo": memory,
            "GetUtilizationRates": lambda device: (
                fail("NOT_SUPPORTED") if device.card else SimpleNamespace(gpu=9)
            ),
            "GetCudaComputeCapability": lambda device: fail("INVALID_ARGUMENT") if device.card else (9, 0),
            "IsMigDeviceHandle": lambda device: bool(device.card),
            "GetDeviceHandleFromMigDeviceHandle": lambda device: device.card,
            "GetMigMode": lambda card: fail("NOT_SUPPORTED") if card.instances is None else [1, 1],
            "GetMaxMigDeviceCount": lambda card: 7,
            "GetMigDeviceHandleByIndex": lambda card, slot: card.instances.get(slot) or fail("NOT_FOUND"),
        }
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: init and fail(init))
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvmlDevice{name}", call)

    return install


@pytest.mark.parametrize("allowed", [None, "0", "GPU-a", "MIG-b"])
def test_a_mig_instance_in_a_container_is_the_gpu(machine, monkeypatch, allowed):
    machine(in_mig_mode(s2="MIG-b"))
    if allowed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    (gpu,) = expected_placement(Compute()).candidates
    assert (gpu.total_bytes, gpu.free_bytes, gpu.capability) == (10 * GIB, 5 * GIB, (9, 0))
    assert showing_only([gpu], {}) == {"CUDA_VISIBLE_DEVICES": "MIG-b"}
    assert Sampler([gpu], Node()).sample([])["gpus"][0]["total_gib"] == 10


@pytest.mark.parametrize("memory", ["NOT_SUPPORTED", 0])
def test_a_dgx_sparks_gpu_has_the_hosts_memory(machine, memory):
    machine(Device("GPU-a", memory))
    (gpu,) = expected_placement(Compute()).candidates
    assert 0 < gpu.free_bytes <= gpu.total_bytes == psutil.virtual_memory().total
    (sample,) = Sampler([gpu], Node()).sample([])["gpus"]
    assert (sample["utilization"], sample["total_gib"]) == (9, round(gpu.total_bytes / GIB, 2))


@pytest.mark.parametrize(
    ("error", "allowed"), [("NO_PERMISSION", None), ("GPU_IS_LOST", "1"), ("GPU_IS_LOST", "GPU-b")]
)
def test_a_card_that_is_not_ours_does_not_hide_the_others(machine, monkeypatch, error, allowed):
    machine(Device("GPU-a", error=error), Device("GPU-b"))
    if allowed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert [(gpu.index, gpu.uuid) for gpu in visible_gpus()] == [(0, "GPU-b")]


ON_THE_BUS = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}


@pytest.mark.parametrize(
    ("cards", "driver", "cause"),
    [
        ([], {"init": "LIB_RM_VERSION_MISMATCH"}, "version mismatch"),
        ([], {"init": "UNKNOWN"}, "Unknown Error"),
        ([], {"init": "DRIVER_NOT_LOADED", "files": ON_THE_BUS}, "Driver Not Loaded"),
        ([], {"init": "LIBRARY_NOT_FOUND", "files": {"dev/nvidiactl": ""}}, "Library Not Found"),
        ([Device("GPU-a", error="GPU_IS_LOST")], {}, "GPU is lost"),
        ([Device("GPU-a", "NO_PERMISSION")], {}, "Insufficient Permissions"),
        ([in_mig_mode()], {}, "MIG mode, and has no instance"),
    ],
)
def test_a_broken_driver_stops_a_run_unless_it_asks_for_the_cpu(
    machine, monkeypatch, home, cards, driver, cause
):
    machine(*cards, **driver)
    for compute in (Compute(), Compute(gpus=1)):
        with pytest.raises(InputError, match=f"(?i){cause}.*nvidia-smi.*`gpus: 0`"):
            expected_placement(compute)
    with pytest.raises(InputError, match="GPU cannot be used"):
        start("org/model", "org/data", compute={})
    assert not home.exists()
    assert not any(expected_placement(compute).on_gpu for compute in (Compute(gpus=0), Compute(processes=2)))
    assert expected_placement(Compute(slurm={})).on_gpu  # a login node's driver is not the job's
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert not expected_placement(Compute()).on_gpu


@pytest.mark.parametrize(
    "driver", [{"init": "LIBRARY_NOT_FOUND", "files": ON_THE_BUS}, {"init": "DRIVER_NOT_LOADED"}, {}]
)
def test_a_machine_with_no_driver_or_no_card_trains_on_the_cpu(machine, driver):
    machine(**driver)
    assert not expected_placement(Compute()).on_gpu


@pytest.mark.parametrize(
    ("kernel", "given", "expected"),
    [
        ("6.8.0-45-generic", None, "expandable_segments:True"),
        ("5.15.167.4-microsoft-standard-WSL2", None, None),
        ("5.15.167.4-microsoft-standard-WSL2", "PYTORCH_CUDA_ALLOC_CONF", "the user's"),
        ("6.8.0-45-generic", "PYTORCH_ALLOC_CONF", None),
    ],
)
def test_ranks_get_expandable_segments_but_not_on_wsl(tmp_path, monkeypatch, kernel, given, expected):
    monkeypatch.setattr(platform, "release", lambda: kernel)
    monkeypatch.setattr("nbfinetune.supervisor.workers.Worker", lambda name, attempt, command, env: env)
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.setenv(name, "the user's") if name == given else monkeypatch.delenv(name, raising=False)
    folder = RunFolder(tmp_path)
    (env,) = Ranks(folder, folder.attempt(1), Node(), [], 1).start(None, "127.0.0.1", 0)
    assert env.get("PYTORCH_CUDA_ALLOC_CONF") == expected
