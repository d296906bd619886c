"""On the PYTHONPATH of the tests' runs: has server.py do a worker's job, and ends as that job does.

This process stays the supervisor's child. The job gets its arguments, environment, files and signals.
"""

import os
import sys

WORKERS = ("rank", "prepare", "fetch", "rpc")
MODULES = ("nbfinetune.tracking", *(f"nbfinetune.process.{name}" for name in WORKERS))


def read_at_import():
    """The variables that the libraries look at only once, and which the server must share."""
    names = sorted(
        name for name in os.environ if name.startswith(("HF_", "TRANSFORMERS_", "TRITON_INTERPRET"))
    )
    quiet = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_TELEMETRY")
    settings = [f"{name}={os.environ[name]}" for name in names if name not in quiet]
    return " ".join([sys.prefix, os.environ.get("PYTHONPATH", "").split(os.pathsep)[0], *settings])


def needs_its_own_imports(module, arguments):
    """DeepSpeed is hidden from the server's libraries, and a user's function watches imports."""
    from pathlib import Path

    if module == "nbfinetune.process.rank":
        recipe = Path(arguments[0], "recipe.yaml")
        return not recipe.exists() or any(
            word in recipe.read_text() for word in ("zero", "deepspeed", "offload")
        )
    return False


def hand_over(address, command):
    import json
    import signal
    import socket

    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    files = [fd for fd in range(256) if fd != server.fileno() and os.path.exists(f"/dev/fd/{fd}")]  # noqa: PTH110
    os.umask(umask := os.umask(0))
    job = {"command": command, "env": dict(os.environ), "cwd": os.getcwd(), "files": files, "umask": umask}  # noqa: PTH109
    socket.send_fds(server, [b"."], files)
    server.sendall(json.dumps(job | {"read_at_import": read_at_import()}).encode() + b"\n")
    replies = server.makefile()
    if not (pid := int(replies.readline())):
        return
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: os.kill(pid, caught))
    if (status := int(replies.readline() or 1)) < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if (address := os.environ.get("PRELOADED_SERVER")) and sys.orig_argv[1:3] == ["-P", "-m"]:
    module, *arguments = sys.orig_argv[3:]
    if module in MODULES and not needs_its_own_imports(module, arguments):
        hand_over(address, [module, *arguments])
