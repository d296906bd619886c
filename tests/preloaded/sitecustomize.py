"""On the PYTHONPATH of the tests' runs: has server.py do a worker's job, and ends as that job does.

This process stays the supervisor's child. The job gets its arguments, environment, files and signals.
"""

import gc
import os
import sys

WORKERS = ("rank", "shared", "prepare", "fetch", "rpc")
MODULES = ("nbfinetune.tracking", *(f"nbfinetune.process.{name}" for name in WORKERS))


def read_at_import():
    """The variables that the libraries look at only once, and which the server must share."""
    names = ("HF_ENDPOINT", "HF_HOME", "TRITON_INTERPRET")
    return [os.environ.get("PYTHONPATH", "").split(os.pathsep)[0], *map(os.environ.get, names)]


def run_rank_hook(module):
    """A test may name a file in $RANK_HOOK. Every rank runs it first, whether it is forked or not."""
    if module == "nbfinetune.process.rank" and (path := os.environ.get("RANK_HOOK")):
        with open(path) as file:  # noqa: PTH123
            exec(compile(file.read(), path, "exec"), {"__name__": "rank_hook"})


def hand_over(address, command):
    import json
    import signal
    import socket

    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    files = [fd for fd in range(256) if fd != server.fileno() and os.path.exists(f"/dev/fd/{fd}")]  # noqa: PTH110
    os.umask(umask := os.umask(0))
    job = {"command": command, "env": dict(os.environ), "cwd": os.getcwd(), "files": files, "umask": umask}  # noqa: PTH109
    job |= {"client": os.getpid(), "read_at_import": read_at_import()}
    socket.send_fds(server, [b"."], files)
    server.sendall(json.dumps(job).encode() + b"\n")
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


# The tests' processes do little but import, and a quarter of that goes to looking for garbage.
gc.set_threshold(100_000)
if sys.orig_argv[1:3] == ["-P", "-m"] and sys.orig_argv[3] in MODULES:
    module, *arguments = sys.orig_argv[3:]
    if address := os.environ.get("PRELOADED_SERVER"):
        hand_over(address, [module, *arguments])
    run_rank_hook(module)
