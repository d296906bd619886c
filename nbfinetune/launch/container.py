"""Runs a node's supervisor in a container.

Pyxis is a set of srun's options. Apptainer and Docker are started on the node, where the GPUs can be
seen, by `python -m nbfinetune.launch.container RUN_FOLDER ATTEMPT`.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.plan.hardware import amd
from nbfinetune.plan.hardware.placement import Gpu, showing_only, visible_gpus
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.function import Function
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.supervisor.processes import LIFELINE

_PASSED_IN = re.compile(
    r"(NBFINETUNE|HF|WANDB|NCCL|RCCL|GLOO)_\w+|SLURM_(JOB_ID|NODEID|RESTART_COUNT)|SLURMD_NODENAME|USER"
)
# Each runtime splits its list of mounts at some of these, and they have no escape in common.
_NOT_IN_A_MOUNT = re.compile(r'[,:"\\\x00-\x1f]')


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}" + ":ro" * self.read_only


def _home_of(folder: RunFolder) -> str:
    return str(folder.path.parent.parent if folder.path.parent.name == "runs" else folder.path)


def _model_folders(asked: Recipe | Function, folder: RunFolder) -> set[Path]:
    if isinstance(asked, Function):
        return set()
    if fetched := read_json(folder.fetched):
        found = {
            Path(path) for key, path in fetched["model"].items() if path and key not in ("name", "commit")
        }
    else:
        found = {Path(asked.model).expanduser().absolute()}
    found = set(filter(Path.is_dir, found))
    # The hub's cache is links into another folder.
    return found | {file.resolve().parent for path in found for file in path.iterdir() if file.is_file()}


def mounts(asked: Recipe | Function, folder: RunFolder) -> list[Mount]:
    """The runs' home and the model, or a function's folder, each at its own path; then those asked for."""
    assert asked.compute.container
    found = [Mount(_home_of(folder), _home_of(folder))]
    if isinstance(asked, Function) and asked.folder not in ("", "/", found[0].target):
        found += [Mount(asked.folder, asked.folder)] * Path(asked.folder).is_dir()
    for path in sorted(_model_folders(asked, folder)):
        if not any(path.is_relative_to(mount.target) for mount in found):
            found.append(Mount(str(path), str(path), read_only=True))
    for text in asked.compute.container.mounts:
        source, *rest = text.split(":")
        own = Mount(source, rest[0] if rest else source, len(rest) == 2)
        found = [*(mount for mount in found if mount.target != own.target), own]
    for mount in found:
        if _NOT_IN_A_MOUNT.search(mount.source + mount.target):
            raise InputError(
                f"compute.container: {mount.source!r} cannot be mounted. Use a path with no comma, colon, "
                "double quote, backslash or line break."
            )
    return found


def pyxis_lines(asked: Recipe | Function, folder: RunFolder) -> list[str]:
    """Lines of bash that put srun's options in the array `container`."""
    assert asked.compute.container
    words = [shlex.quote(f"--container-image={asked.compute.container.image}")]
    words += ['--container-mounts="$mounts"', '--container-workdir="$run"']
    if asked.compute.env:  # or the image's own values would win
        words.append(f"--container-env={','.join(asked.compute.env)}")
    return [
        f"mounts={shlex.quote(','.join(map(str, mounts(asked, folder))))}",
        "[[ ! -e /dev/kfd ]] || mounts+=,/dev/kfd:/dev/kfd,/dev/dri:/dev/dri  # AMD; enroot adds NVIDIA's",
        "export PYTHONNOUSERSITE=1",
        f"container=({' '.join(words)})",
        "",
    ]


def _docker_devices(gpus: list[Gpu]) -> list[str]:
    if not gpus:
        return []
    fabric = ["--device=/dev/infiniband"] if Path("/dev/infiniband").exists() else []
    if not (cards := [gpu.amd_card for gpu in gpus if gpu.amd_card]):
        # By id, as Docker starts outside the job's cgroup. It reads the value as CSV, hence the quotes.
        return [f'--gpus="device={",".join(gpu.uuid for gpu in gpus)}"', *fabric]
    devices = ["dev/kfd", *(f"dev/dri/{card.device.parent.name}" for card in cards)]
    groups = sorted({(amd.ROOT / device).stat().st_gid for device in devices})
    words = [*(f"--device=/{device}" for device in devices), *(f"--group-add={group}" for group in groups)]
    return [*words, "--security-opt=seccomp=unconfined", *fabric]


def command(
    asked: Recipe | Function, folder: RunFolder, number: int, gpus: list[Gpu]
) -> tuple[list[str], dict[str, str]]:
    """Apptainer's or Docker's command line, and its added environment. No variable's value is on the line."""
    compute, shown = asked.compute, mounts(asked, folder)
    assert compute.container
    held = asked.secrets if isinstance(asked, Function) else []
    inside = {name: value for name, value in os.environ.items() if _PASSED_IN.fullmatch(name) or name in held}
    inside |= {"NBFINETUNE_HOME": _home_of(folder), "PYTHONNOUSERSITE": "1", LIFELINE: "1", **compute.env}
    if compute.stage:
        inside["TMPDIR"] = scratch = tempfile.gettempdir()
        shown += [] if any(mount.target == scratch for mount in shown) else [Mount(scratch, scratch)]
    arguments = ["-P", "-m", "nbfinetune.supervisor", str(folder.path), str(number)]
    if compute.container.runtime == "apptainer":
        # --no-eval: otherwise Apptainer runs the `$(...)` in a variable's value.
        words = ["apptainer", "exec", "--cleanenv", "--no-eval", f"--pwd={folder.path}"]
        words += ["--rocm" if gpu.amd_card else "--nv" for gpu in gpus[:1]]
        words += [*(f"--bind={mount}" for mount in shown), compute.container.image, "python3", *arguments]
        return words, {f"APPTAINERENV_{name}": value for name, value in showing_only(gpus, inside).items()}
    words = ["docker", "run", "--rm", "--interactive", "--init", "--network=host", "--ipc=host"]
    words += ["--ulimit=memlock=-1", f"--user={os.getuid()}:{os.getgid()}", f"--workdir={folder.path}"]
    words += _docker_devices(gpus)
    for mount in shown:
        words.append(
            f"--mount=type=bind,source={mount.source},target={mount.target}" + ",readonly" * mount.read_only
        )
    # The image knows no such user, and libraries want a name and a home to write caches in.
    inside = {"USER": "nbfinetune", **inside}
    words += [*(f"--env={name}" for name in inside), *["--env=HOME=/tmp"] * ("HOME" not in inside)]
    return [*words, "--entrypoint=python3", compute.container.image, *arguments], inside


def main(folder: RunFolder, number: int) -> int:
    on_gpu = read_json(folder.attempt(number).start)["device"] == "cuda"
    words, env = command(folder.asked(), folder, number, visible_gpus(any_torch=True) if on_gpu else [])
    try:
        # Docker's containers outlive its client. This pipe closes when we die, and the supervisor then ends.
        child = subprocess.Popen(words, stdin=subprocess.PIPE, env=os.environ | env)
    except FileNotFoundError:
        sys.exit(f"compute.container: there is no {words[0]} here. Load it in compute.setup, or install it.")
    for caught in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(caught, lambda number, _: child.send_signal(number))
    return child.wait()


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1])), int(sys.argv[2])))
