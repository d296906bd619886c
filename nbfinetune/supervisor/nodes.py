"""How the supervisors of a Slurm job, one on each node, find their attempt and each other."""

import ipaddress
import os
import shutil
import socket
import time
import uuid
from dataclasses import dataclass
from typing import Self

import psutil

from nbfinetune.errors import RunError
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import Attempt, RunFolder

ADDRESS = "NBFINETUNE_FIRST_NODE"  # set by the job's script


@dataclass(frozen=True)
class Node:
    index: int = 0
    count: int = 1
    name: str | None = None
    """Slurm's name for it; None outside Slurm."""
    turn: str | None = None
    """Tells this start of the job from those before a requeue."""

    @classmethod
    def in_slurm(cls, count: int) -> Self:
        env = os.environ
        turn = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}"
        return cls(int(env["SLURM_NODEID"]), count, env["SLURMD_NODENAME"], turn)


def open_attempt(folder: RunFolder, submitted: Attempt) -> Attempt | None:
    """For the first node: the attempt that was submitted, or after a requeue a new one.

    None if the run has ended or gone on in another job, and somebody has requeued this one even so.
    """
    folder.requeue_request.unlink(missing_ok=True)
    last = folder.attempts()[-1]
    if last.exit.exists() or (last != submitted and read_json(last.job) != read_json(submitted.job)):
        return None
    if not last.claim.exists() or last.stop_request.exists():
        last.queue.unlink(missing_ok=True)  # it says that the job is waiting
        return last
    draft, attempt = Attempt(last.path.with_name(f".{uuid.uuid4().hex}")), folder.attempt(last.number + 1)
    draft.path.mkdir()
    write_json(draft.start, read_json(last.start) | {"time": time.time()})
    shutil.copyfile(last.job, draft.job)
    draft.path.rename(attempt.path)
    return attempt


def join_attempt(folder: RunFolder, node: Node) -> Attempt | None:
    """For the other nodes: waits until the first has opened the attempt. None if the run has ended."""
    while True:
        last = folder.attempts()[-1]
        list(last.path.iterdir())  # makes NFS look again
        if last.exit.exists():
            return None
        if (read_json(last.claim) or {}).get("turn") == node.turn:
            return last
        time.sleep(0.5)


def listen(node: Node, backlog: int) -> tuple[socket.socket, str]:
    """The rendezvous socket, on a port that the system chose, and the address at which ranks find it."""
    address = os.environ[ADDRESS] if node.count > 1 else "127.0.0.1"
    try:
        family, _, _, _, (own, *_) = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise RunError(f"The first node's address, {address!r}, cannot be looked up: {error}.") from None
    # Debian points a machine's own name at loopback, where the other nodes would never arrive.
    if own != address and ipaddress.ip_address(own).is_loopback:
        family, own = socket.AF_INET, ""
    return socket.create_server((own, 0), family=family, backlog=backlog), address


def interface_towards(address: str) -> str | None:
    """The network interface that leads to the first node. Gloo would go by the host's name."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(address, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # chooses a route, and sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, links in interfaces if any(link.address == own for link in links)), None)
