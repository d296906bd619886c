"""A real `mlflow server` on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

from tests.training import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def answers(port):
    import requests

    try:
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=2).ok
    except requests.RequestException:
        return False


@contextlib.contextmanager
def mlflow_server(folder, port, empty_store):
    shutil.copy(empty_store, folder / "server.db")
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/server.db"]
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=folder, env=env, process_group=0)
    try:
        wait_until(lambda: answers(port))
        yield server
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
