"""A real two-node Slurm cluster and a real sshd. Each test process starts its own, on loopback."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.login import LoginNode
from tests.cluster.slurm import jobs

CLUSTER = Path(__file__).with_name("cluster.sh")


def free_ports(count):
    """The first of `count` in a row, below those that the system hands out."""
    while True:
        first = random.SystemRandom().randrange(20000, 32000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


@pytest.fixture(scope="session")
def need_daemon(need_program):
    def need(name, package):
        if os.geteuid():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"starting {name} needs root")
        return need_program(shutil.which(name) or f"/usr/sbin/{name}", package)

    return need


@pytest.fixture(scope="session")
def slurm_conf(need_daemon):
    for name in ("munged", "slurmctld", "slurmd", "sbatch"):
        need_daemon(name, {"munged": "munge", "sbatch": "slurm-client"}.get(name, name))
    # Not under pytest's folder: that is private, and too long a path for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        env = os.environ | {"CLUSTER_PORT": str(free_ports(3))}
        try:
            subprocess.run([CLUSTER, "up", folder], env=env, check=True)
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([CLUSTER, "down", folder], env=env, check=True)


@pytest.fixture
def slurm(slurm_conf, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_conf)
    yield
    for job in jobs():
        subprocess.run(["scancel", job], check=True)


@pytest.fixture
def login(need_daemon, slurm, home, tmp_path, monkeypatch):
    node = LoginNode(tmp_path / "login", need_daemon("sshd", "openssh-server"), free_ports(1))
    monkeypatch.setenv("PATH", f"{node.programs}{os.pathsep}{os.environ['PATH']}")
    node.start()
    yield node
    node.cut()
    for state in home.glob("runs/*/remote.json"):
        state.unlink()  # or the mirror of a failed test would try to connect for ever
