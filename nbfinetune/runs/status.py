"""The one function that says how a run stands, and the request that stops it."""

import time
from dataclasses import dataclass, replace
from typing import Literal

from nbfinetune.runs.failure import Failure, log_tail
from nbfinetune.runs.files import is_locked, read_json, write_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.queue import ENDINGS, SlurmJob
from nbfinetune.secrets import with_names_for

State = Literal["queued", "running", "finished", "failed", "stopped"]
_SHARED_DISK_LAG = 60  # seconds for which NFS may hide a file that another host has made


@dataclass(frozen=True)
class Status:
    state: State
    error: str | None = None
    """For a failed run: the cause, in a line or a few."""
    traceback: str | None = None
    bad_input: bool = False
    """Whether the cause lies in the recipe or the data."""
    detail: str | None = None
    """For a run that has not ended: its state and reason in Slurm's queue, or a lost connection."""
    pending: Literal["stopping", "deleting"] | None = None
    """What has been asked for, and has not happened yet."""
    halved: bool = False
    """Whether it was its sweep's halving that stopped it."""

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")

    def label(self, phase: str | None) -> str:
        """The word that a view shows. static/chart.js chooses the same."""
        return self.pending or (phase or "starting" if self.state == "running" else self.state)


def status_of(folder: RunFolder) -> Status:
    status = _status(folder)
    if status.ended:
        status = replace(status, pending="deleting" if is_locked(folder.removing) else None)
        if status.state == "stopped" and any(last.halved.exists() for last in folder.attempts()[-1:]):
            status = replace(status, halved=True, detail="Stopped by halving")
    elif any(last.stop_request.exists() for last in folder.attempts()[-1:]):
        status = replace(status, pending="stopping")
    if not (status.error and (private := folder.private_values())):
        return status
    traceback = status.traceback and with_names_for(private, status.traceback)
    return replace(status, error=with_names_for(private, status.error), traceback=traceback)


def _status(folder: RunFolder) -> Status:
    if folder.remote.exists():
        watched, status = is_locked(folder.mirror_lock), Status(**read_json(folder.remote)["status"])
        stale = f"As last seen on its host. `nbfinetune wait {folder.name}` connects again."
        return status if watched or status.ended else replace(status, detail=stale)
    attempts = folder.attempts()
    if not attempts:
        return Status("failed", "The run was never started. Resume it.")
    last = attempts[-1]
    # In this order: exit.json and job.json are written before the lock is let go.
    alive = is_locked(last.alive)
    if end := _recorded_end(last):
        return end
    if job := SlurmJob.of(last):
        return _status_in_slurm(folder, last, job)
    if alive:
        return Status("running" if last.claim.exists() else "queued")
    if not last.claim.exists() and (said := log_tail(last.log("supervisor"), lines=8)):
        return Status("failed", f"The run could not start:\n{said}")
    return Status(
        "failed",
        "The run's processes ended without a word: they were killed, or the machine went down. "
        + _go_on(folder),
    )


def _go_on(folder: RunFolder) -> str:
    return f"`nbfinetune resume {folder.name}` goes on from the last checkpoint."


def _recorded_end(attempt: Attempt) -> Status | None:
    end = read_json(attempt.exit)
    return Status(end["state"], end["error"], end["traceback"], end["bad_input"]) if end else None


def _status_in_slurm(folder: RunFolder, attempt: Attempt, job: SlurmJob) -> Status:
    """No lock reaches across hosts, and only Slurm knows whether an interrupted job will come back."""
    answer = job.state(attempt)
    reason = f" ({answer.reason})" if answer.reason else ""
    if not answer.ended:
        detail = f"Slurm job {job.id}: {answer.state.lower().replace('_', ' ')}{reason}"
        if answer.trouble:
            detail += f", when last known. Slurm does not answer: {answer.trouble}"
        began = answer.state in ("RUNNING", "COMPLETING") or answer.trouble
        return Status("running" if began and attempt.claim.exists() else "queued", detail=detail)
    list(attempt.path.iterdir())  # makes NFS look again
    if end := _recorded_end(attempt):
        return end
    if (
        answer.state == "COMPLETED"
        and attempt.claim.exists()
        and time.time() < answer.since + _SHARED_DISK_LAG
    ):
        return Status("running")
    if attempt.stop_request.exists():
        return Status("stopped")
    said = log_tail(folder.slurm_log(job.id), lines=8)
    ending = f"{ENDINGS[answer.state]}{reason}"
    if answer.state == "FAILED" and attempt.interruption.exists():
        ending = "was interrupted, and could not be requeued"
    error = f"Slurm job {job.id} {ending}. {_go_on(folder)}"
    if said:
        error += f" Its log ends:\n{said}"
    elif answer.state == "FAILED" and not folder.slurm_log(job.id).exists():
        error += f" It left no log: check that the nodes can write to {folder.path}."
    return Status("failed", error)


def record_end(attempt: Attempt, state: State, failure: Failure | None = None) -> None:
    write_json(
        attempt.exit,
        {
            "state": state,
            "time": time.time(),
            "error": failure and failure.error,
            "traceback": failure and failure.traceback,
            "bad_input": bool(failure and failure.bad_input),
        },
    )


def request_stop(attempt: Attempt, force: bool = False) -> None:
    """The ranks see the request at their next step. With `force` they are killed, with no checkpoint."""
    attempt.stop_request.parent.mkdir(exist_ok=True)
    write_json(attempt.stop_request, {"force": force})
