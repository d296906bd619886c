"""Imports torch and the other libraries once, and forks for each worker that sitecustomize.py hands over.

A tiny run spends nine tenths of its time on those imports. This process ends when its input does.
"""

import contextlib
import fcntl
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from importlib import import_module
from pathlib import Path

from sitecustomize import read_at_import, run_rank_hook

MODULES = (
    "bitsandbytes",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "peft",
    "nbfinetune.data.prepare",
    "nbfinetune.export.register",
    "nbfinetune.prepare.run",
    "nbfinetune.tracking.follow",
    "nbfinetune.train.loop",
)


def import_libraries():
    gc.disable()
    import_module("transformers.integrations.deepspeed")  # while it can see that DeepSpeed is installed
    sys.modules["deepspeed"] = None  # as the workers do
    for name in MODULES:
        import_module(name)
    from transformers import AutoTokenizer, LlamaForCausalLM, conversion_mapping  # noqa: F401
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

    conversion_mapping.get_checkpoint_conversion_mapping("llama")  # the first call compiles many patterns
    del sys.modules["deepspeed"]
    gc.freeze()
    gc.enable()


def work(job, files):
    import huggingface_hub
    import torch

    os.setsid()
    with contextlib.suppress(OSError):  # by this name tests/cluster/slurm.py finds it
        Path("/proc/self/comm").write_text(f"for-{job['client']}")
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, 256) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, job["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(job["env"])
    os.chdir(job["cwd"])
    os.umask(job["umask"])
    tempfile.tempdir = None
    huggingface_hub.constants.HF_HUB_OFFLINE = os.environ.get("HF_HUB_OFFLINE") == "1"
    if cache := os.environ.get("HF_HUB_CACHE"):
        huggingface_hub.constants.HF_HUB_CACHE = cache
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    torch.seed()
    sys.argv = job["command"]
    status = 0
    try:
        run_rank_hook(sys.argv[0])
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)


def look_after(client):
    """Tells the client the job's id, or 0 to do it itself, and then its status. It ends with the client."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    files = socket.recv_fds(client, 1, 64)[1]
    with client.makefile() as lines:
        job = json.loads(lines.readline())
    if job["read_at_import"] != read_at_import():
        return client.sendall(b"0\n")
    if not (pid := os.fork()):
        client.close()
        work(job, files)
    for file in files:
        os.close(file)

    def end_with_client():
        with contextlib.suppress(OSError):
            client.recv(1)
        for kill in (os.kill, os.killpg):  # it may not have its own group yet
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)

    (ending := threading.Thread(target=end_with_client)).start()
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % pid)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    ending.join()


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    listening = socket.socket(fileno=int(sys.argv[1]))
    import_libraries()
    signal.signal(signal.SIGCHLD, reap)
    while 0 not in select.select([0, listening], [], [])[0]:
        with listening.accept()[0] as client:
            if not os.fork():
                listening.close()
                with contextlib.suppress(OSError, ValueError):  # the client was killed
                    look_after(client)
                os._exit(0)
    os._exit(0)
