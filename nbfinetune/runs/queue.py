"""What Slurm says of an attempt's job. It needs no accounting database, and seldom asks."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import Attempt

FORGOTTEN = "FORGOTTEN"  # Slurm drops a job some minutes after its end
ENDINGS = {
    "BOOT_FAIL": "could not boot its nodes",
    "CANCELLED": "was cancelled",
    "COMPLETED": "ended before the run did",
    "DEADLINE": "missed its deadline",
    "FAILED": "failed",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of host memory; raise compute.slurm.mem",
    "PREEMPTED": "was pre-empted",
    "TIMEOUT": "reached its time limit; raise compute.slurm.time",
    FORGOTTEN: "has left the queue",
}
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 30


@dataclass(frozen=True)
class Answer:
    state: str
    reason: str
    since: float
    """When this state was first seen."""
    asked: float
    trouble: str | None = None
    """Why the latest question got no answer. The state is then the one last known."""

    @property
    def ended(self) -> bool:
        return self.state in ENDINGS


# For a reader that may not write in the run's folder.
_unsaved: dict[Path, Answer] = {}


@dataclass(frozen=True)
class SlurmJob:
    id: str
    name: str
    cluster: str | None = None

    @classmethod
    def of(cls, attempt: Attempt) -> Self | None:
        fields = read_json(attempt.job)
        return cls(**fields) if fields else None

    def call(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        # A user's own defaults, such as SQUEUE_PARTITION, would hide the job.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
        command = [program, *([f"--clusters={self.cluster}"] if self.cluster else []), *arguments]
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env, timeout=20
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return subprocess.CompletedProcess(command, 1, "", str(error))

    def state(self, attempt: Attempt, fresh: bool = False) -> Answer:
        """All readers share one answer, which may get older the longer the state has lasted."""
        saved = read_json(attempt.queue)
        last, now = _unsaved.get(attempt.queue) or (Answer(**saved) if saved else None), time.time()
        if last:
            pause = min(max((now - last.since) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if not fresh and (last.ended or abs(now - last.asked) < pause):
                return last
        answer = self._ask(last or Answer("PENDING", "", now, now))
        _unsaved[attempt.queue] = answer
        with suppress(OSError):
            write_json(attempt.queue, asdict(answer))
            _unsaved.pop(attempt.queue, None)  # a view's thread may have been here first
        return answer

    def _ask(self, last: Answer) -> Answer:
        said = self.call("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T|%r|%j")
        now = time.time()
        if said.returncode and "Invalid job id" not in said.stderr:
            return replace(last, asked=now, trouble=said.stderr.strip().rpartition("\n")[2] or "no answer")
        rows = [line.split("|", 2) for line in said.stdout.splitlines() if line.count("|") >= 2]
        # By name too: ids are used again, and this may be another cluster that shares the disk.
        state, reason, _ = next((row for row in rows if row[2] == self.name), (FORGOTTEN, "", ""))
        if state == FORGOTTEN and last.ended:
            return last
        return Answer(
            state, "" if reason == "None" else reason, last.since if state == last.state else now, now
        )
