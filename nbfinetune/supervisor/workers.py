"""The processes of one attempt: the one that prepares, and the ranks.

The ranks are our own children, not torchrun's. That spares a process that holds torch, and lets us bind
the rendezvous port ourselves, on one address, with no moment in which another run could take it.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbfinetune.plan.hardware.placement import Gpu, showing_only
from nbfinetune.runs.failure import Failure, log_tail
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.supervisor.compiled import cache_variables
from nbfinetune.supervisor.nodes import Node, interface_towards
from nbfinetune.supervisor.processes import child_environment, kill_group, module_command, start_guardian
from nbfinetune.system import in_wsl, loopback_interface, usable_cores


class Worker:
    """A child whose standard input is a pipe from us: it waits there for its turn, and ends when we do."""

    def __init__(
        self, name: str, attempt: Attempt, command: list[str], env: dict[str, str], keep: Sequence[int] = ()
    ) -> None:
        self.name, self.attempt = name, attempt
        self._guardian = start_guardian()
        with attempt.log(name).open("ab") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=keep,
                process_group=self._guardian.pid,
            )

    def go(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has died, which the next poll shows
            os.write(self.process.stdin.fileno(), b"\n")

    @property
    def done(self) -> bool:
        return self.process.poll() is not None

    def kill(self) -> None:
        kill_group(self._guardian)
        self.process.kill()  # it may have left the group
        self.process.wait()

    def failure(self) -> Failure | None:
        """What the worker said of its failure, or else what its exit status says."""
        who = self.name.replace("-", " ").capitalize() if self.name.startswith("rank") else "Preparing"
        if said := Failure.read(self.attempt.error(self.name)):
            return replace(said, error=f"{who} failed: {said.error}") if said.traceback else said
        code = self.process.poll()
        if not code:
            return None
        tail = log_tail(self.attempt.log(self.name))
        if code == -signal.SIGKILL:
            cause = (
                "was killed (SIGKILL). Unless somebody killed it, the machine ran out of memory: lower "
                "train.max_length or train.per_device_train_batch_size, use fewer ranks, or a smaller model."
            )
        else:
            cause = f"was ended by {signal.strsignal(-code)}." if code < 0 else f"exited with status {code}."
        return Failure(f"{who} {cause}", tail or None)


def first_failure(workers: list[Worker]) -> Failure | None:
    """The cause, not its echoes: when one rank goes, the others fail for the lost connection.

    A worker that died without a word has time 0, and so comes first.
    """
    failures = filter(None, (worker.failure() for worker in workers))
    return min(failures, key=lambda failure: failure.time, default=None)


def environment_for(gpus: list[Gpu]) -> dict[str, str]:
    return showing_only(gpus, child_environment())


def _shielded(command: list[str], node: Node) -> list[str]:
    """Slurm signals every process of a job. Ours must live to save a checkpoint, so only we listen."""
    return ["/bin/sh", "-c", 'trap "" TERM USR1; exec "$@"', "sh", *command] if node.name else command


def start_preparation(folder: RunFolder, attempt: Attempt, node: Node, gpus: list[Gpu]) -> Worker:
    command = module_command("nbfinetune.process.prepare", folder.path, attempt.number)
    offline = {"HF_HUB_OFFLINE": "1"} if folder.fetched.exists() else {}
    return Worker("prepare", attempt, _shielded(command, node), environment_for(gpus) | offline)


def rank_defaults(folder: RunFolder, count: int, address: str | None = None) -> dict[str, str]:
    """Variables for the `count` ranks of a node. `address` is the first node's, if there are several."""
    defaults = cache_variables() | {
        "OMP_NUM_THREADS": str(max(usable_cores() // count, 1)),
        "WANDB_DIR": str(folder.path),
    }
    # WSL's driver refuses the calls that this takes. And torch would prefer it to the user's newer name.
    if not in_wsl() and "PYTORCH_ALLOC_CONF" not in os.environ:
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if address is None:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback_interface())
    elif interface := interface_towards(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    return defaults


class Ranks:
    """How one node starts its ranks. Staging changes `python` and `env`."""

    def __init__(self, folder: RunFolder, attempt: Attempt, node: Node, gpus: list[Gpu], count: int) -> None:
        self._folder, self._attempt, self._node, self._count = folder, attempt, node, count
        self.python = Path(sys.executable)
        # A recipe's model has been fetched by now.
        self.env = environment_for(gpus) | ({} if folder.function_file.exists() else {"HF_HUB_OFFLINE": "1"})

    def start(self, store: socket.socket | None, address: str, port: int) -> list[Worker]:
        """`store` is the rendezvous socket, which only the first node has."""
        attempt, node, count = self._attempt, self._node, self._count
        env = rank_defaults(self._folder, count, address if node.count > 1 else None) | self.env
        own_code = self._folder.function_file.exists()
        _, *arguments = module_command("nbfinetune.process.rank", self._folder.path, attempt.number)
        command = _shielded([str(self.python), *arguments], node)
        if count * node.count == 1 and not own_code:
            return [Worker("rank-0", attempt, command, env)]
        env |= {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        env |= {"WORLD_SIZE": str(count * node.count), "LOCAL_WORLD_SIZE": str(count)}
        ranks = []
        for local in range(count):
            rank = node.index * count + local
            own = {"RANK": str(rank), "LOCAL_RANK": str(local)}
            keep = [store.fileno()] if store and rank == 0 else []
            own |= {"NBFINETUNE_STORE_FD": str(keep[0])} if keep else {}
            ranks.append(Worker(f"rank-{rank}", attempt, command, env | own, keep))
        return ranks
