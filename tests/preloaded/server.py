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

from sitecustomize import read_at_import


def import_libraries():
    sys.modules["deepspeed"] = None  # as the workers do
    import bitsandbytes  # noqa: F401
    import mlflow.pyfunc
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
    import peft  # noqa: F401
    from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

    del sys.modules["deepspeed"]
    gc.freeze()


def work(job, files):
    import huggingface_hub
    import torch

    os.setsid()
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
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    torch.seed()
    sys.argv = job["command"]
    status = 0
    try:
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
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=end_with_client, daemon=True).start()
    client.sendall(b"%d\n" % pid)
    client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    listening = socket.socket(fileno=int(sys.argv[1]))
    import_libraries()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listening], [], [])[0]:
        with listening.accept()[0] as client:
            if not os.fork():
                listening.close()
                with contextlib.suppress(OSError, ValueError):  # the client was killed
                    look_after(client)
                os._exit(0)
    os._exit(0)
