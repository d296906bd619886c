"""The processes of one attempt: the one that prepares, and the ranks.

The ranks are our own children, not torchrun's. That spares a process that holds torch, and lets us bind
the rendezvous port ourselves, on loopback, with no moment in which another run could take it.
"""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbfinetune.plan.hardware import Gpu
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.secrets import redact
from nbfinetune.supervisor.processes import child_environment, kill_group, module_command
from nbfinetune.system import loopback_interface, usable_cores


class Worker:
    """A child whose standard input is a pipe from us: it waits there for its turn, and ends when we do."""

    def __init__(
        self, name: str, attempt: Attempt, command: list[str], env: dict[str, str], keep: Sequence[int] = ()
    ) -> None:
        self.name, self._attempt = name, attempt
        with attempt.log(name).open("ab") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=keep,
                process_group=0,
            )

    def go(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has died, which the next poll shows
            os.write(self.process.stdin.fileno(), b"\n")

    @property
    def done(self) -> bool:
        return self.process.poll() is not None

    def kill(self) -> None:
        kill_group(self.process)

    def failure(self) -> Failure | None:
        """What the worker said of its failure, or else what its exit status says."""
        who = self.name.replace("-", " ").capitalize() if self.name != "prepare" else "Preparing"
        if said := Failure.read(self._attempt.error(self.name)):
            return replace(said, error=f"{who} failed: {said.error}") if said.traceback else said
        code = self.process.poll()
        if not code:
            return None
        tail = redact(self._attempt.log(self.name).read_bytes()[-3000:].decode(errors="replace"))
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


def _environment(gpus: list[Gpu]) -> dict[str, str]:
    return child_environment() | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}


def start_preparation(folder: RunFolder, attempt: Attempt, gpus: list[Gpu]) -> Worker:
    command = module_command("nbfinetune.worker.prepare", folder.path, attempt.number)
    return Worker("prepare", attempt, command, _environment(gpus))


def start_ranks(folder: RunFolder, attempt: Attempt, gpus: list[Gpu], count: int) -> list[Worker]:
    # On this node's own disk: nodes that compile into one cache on NFS crash.
    kernels = Path(tempfile.gettempdir()) / f"nbfinetune-{os.getuid()}"
    kernels.mkdir(mode=0o700, exist_ok=True)
    defaults = {
        "OMP_NUM_THREADS": str(max(usable_cores() // count, 1)),
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "GLOO_SOCKET_IFNAME": loopback_interface(),
        "NCCL_SOCKET_IFNAME": loopback_interface(),
        "WANDB_DIR": str(folder.path),
    }
    if kernels.lstat().st_uid == os.getuid():  # never load kernels from a folder that another user made
        defaults["TRITON_CACHE_DIR"] = str(kernels / "triton")
    env = defaults | _environment(gpus) | {"HF_HUB_OFFLINE": "1"}
    command = module_command("nbfinetune.worker.rank", folder.path, attempt.number)
    if count == 1:
        return [Worker("rank-0", attempt, command, env)]
    with socket.create_server(("127.0.0.1", 0), backlog=count) as store:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.getsockname()[1])}
        env |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        ranks = []
        for rank in range(count):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            keep = [store.fileno()] if rank == 0 else []
            own |= {"NBFINETUNE_STORE_FD": str(keep[0])} if keep else {}
            ranks.append(Worker(f"rank-{rank}", attempt, command, env | own, keep))
    return ranks
