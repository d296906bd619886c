"""How nbfinetune starts its own Python processes, and ends them."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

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


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Ends a process that was started with `process_group=0`, and all that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
