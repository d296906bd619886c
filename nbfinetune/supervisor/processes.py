"""How nbfinetune starts its own Python processes, and ends them."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

import nbfinetune

LIFELINE = "NBFINETUNE_LIFELINE"  # tells a supervisor in a container to end when its input does
# Set for the kernel, or by a launcher that started the kernel; wrong for our processes.
_NOT_INHERITED = (
    "MPLBACKEND",
    "JPY_PARENT_PID",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "FORCE_COLOR",
    "CLICOLOR_FORCE",
)


def module_command(module: str, *arguments: object) -> list[str]:
    # -P: a `datasets` folder or `random.py` beside the notebook must not stand in for the library.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def child_environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    root = Path(nbfinetune.__file__).parent.parent
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    if not root.name.endswith("-packages") and str(root) not in paths:
        env["PYTHONPATH"] = os.pathsep.join([*paths, str(root)])  # a checkout that is not installed
    quiet = ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_TELEMETRY", "MLFLOW_DISABLE_TELEMETRY")
    # By default torch's idle threads spin for milliseconds, which on a shared CPU slows it a hundredfold.
    return {"PYTHONUNBUFFERED": "1", "GOMP_SPINCOUNT": "2000", **dict.fromkeys(quiet, "true"), **env}


def start_detached(command: Sequence[str], log: Path, keep: Sequence[int] = ()) -> None:
    """Starts a process that is nobody's child, so that it outlives the kernel and leaves no zombie."""
    with log.open("ab") as output:
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=child_environment(),
            pass_fds=keep,
            start_new_session=True,
            check=True,
        )


def start_guardian() -> subprocess.Popen[bytes]:
    """Leads a new process group, and kills all of it when this process ends, however that happens.

    So nothing that a rank has started outlives the run. And while the guardian is our child, its id cannot
    become another group's.
    """
    # First a signal that can be caught: ninja, for one, then ends its compilers, which have their own groups.
    script = 'trap "" HUP INT TERM USR1; read -r _; kill -s TERM 0; sleep 1; kill -s KILL 0'
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0)


def kill_group(process: subprocess.Popen[Any]) -> None:
    """Ends a process that was started with `process_group=0`, and all that it started."""
    if process.returncode is None:  # once it has been waited for, its id may be anybody's
        strays = _descendants_of_group(process.pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for stray in strays:
            with contextlib.suppress(psutil.Error):
                stray.kill()  # psutil checks that the id is still that process's
    process.wait()


def _descendants_of_group(group: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            found += psutil.Process(pid).children(recursive=True) if os.getpgid(pid) == group else []
    return found
