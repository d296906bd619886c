"""The GPUs of this machine, and how many ranks a recipe gets. Asks the driver, so CUDA is never started."""

from contextlib import suppress
from dataclasses import dataclass

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware import amd, nvidia
from nbfinetune.recipe import Compute

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
DRIVER_FIX = "`nvidia-smi` must work, and list it. After an upgrade of the driver, restart the machine."


@dataclass(frozen=True)
class Gpu:
    index: int
    """Its place among the GPUs that this process may use, as a recipe names it."""
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    """NVIDIA's compute capability. An AMD GPU counts as 8.0 if it has bf16, and as 7.0 if not."""
    amd_card: amd.AmdCard | None = None


def visible_gpus(any_torch: bool = False) -> list[Gpu]:
    """The GPUs that this process may use. `any_torch` is for a container, which brings its own.

    With a broken driver there are none, and `place` refuses a run that has not asked for the CPU.
    """
    gpus = []
    with suppress(nvidia.DriverError):
        gpus = [Gpu(index, **vars(device)) for index, device in enumerate(nvidia.visible_devices())]
    if gpus:
        return gpus
    # Many laptops have an AMD GPU in the processor, and a torch that cannot use it.
    if not (cards := amd.visible_cards()) or not (any_torch or amd.torch_has_rocm()):
        return []
    for card in cards:
        used, total = card.memory()
        gpus.append(Gpu(len(gpus), card.uuid, card.name, total, total - used, (7 + card.has_bf16, 0), card))
    return gpus


def showing_only(gpus: list[Gpu], env: dict[str, str]) -> dict[str, str]:
    """`env`, changed so that a child sees just these GPUs, numbered from 0."""
    env = {name: value for name, value in env.items() if name not in GPU_VARIABLES}
    if cards := [gpu.amd_card for gpu in gpus if gpu.amd_card]:
        return env | {"ROCR_VISIBLE_DEVICES": ",".join(str(card.ordinal) for card in cards)}
    return env | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}


def driver_trouble() -> str | None:
    """Why an NVIDIA GPU that is there cannot be used."""
    try:
        nvidia.visible_devices()
    except nvidia.DriverError as error:
        return str(error)
    return None


def check_driver() -> None:
    if trouble := driver_trouble():
        raise InputError(
            f"compute.gpus: this machine's NVIDIA GPU cannot be used: {trouble}. {DRIVER_FIX} "
            "To train on the CPU, set `gpus: 0`."
        )


@dataclass(frozen=True)
class Placement:
    ranks: int
    """On all nodes together."""
    candidates: list[Gpu]
    """The GPUs from which a node's ranks get one each; empty for a run on the CPU."""

    @property
    def on_gpu(self) -> bool:
        return bool(self.candidates)


def place(compute: Compute, gpus: list[Gpu]) -> Placement:
    asked = compute.gpus
    if not gpus and (asked or (asked is None and compute.processes is None)):
        check_driver()
    if asked is None:
        asked = 1 if gpus and compute.processes is None else 0
    if not asked:
        return Placement((compute.processes or 1) * compute.nodes, [])
    count = len(asked) if isinstance(asked, list) else asked
    if compute.processes not in (None, count):
        raise InputError("compute.processes: each GPU gets one rank. Remove it, or set `gpus: 0`.")
    if not gpus:
        raise InputError(
            f"compute.gpus: asked for {asked}, but this machine has no GPU that may be used. "
            f"To train on the CPU set `gpus: 0` (and `processes: {count}` for as many ranks)."
        )
    have = f"this machine has {len(gpus)}: " + ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus)
    if isinstance(asked, list):
        if max(asked) >= len(gpus):
            raise InputError(f"compute.gpus: there is no GPU {max(asked)}; {have}. Choose among those.")
        return Placement(count, [gpus[index] for index in asked])
    if count > len(gpus):
        raise InputError(f"compute.gpus: asked for {count}, but {have}. Ask for {len(gpus)} or fewer.")
    return Placement(count * compute.nodes, gpus)


def expected_placement(compute: Compute) -> Placement:
    """For checks at launch. A job's GPUs are not known yet, so they are taken to be able to do anything."""
    if compute.slurm is None:
        if compute.nodes > 1:
            raise InputError("compute.nodes: several nodes need Slurm. Add `slurm: {partition: ...}`.")
        return place(compute, visible_gpus(any_torch=compute.container is not None))
    if isinstance(compute.gpus, list):
        raise InputError(
            f"compute.gpus: Slurm chooses the GPUs. Give their number: `gpus: {len(compute.gpus)}`."
        )
    unseen = [Gpu(index, "", "GPU", 2**40, 2**40, (9, 0)) for index in range(compute.gpus or 1)]
    return place(compute, unseen)
