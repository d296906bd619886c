"""The one function that says how a run stands, and the request that stops it."""

from dataclasses import dataclass
from typing import Literal

from nbfinetune.runs.files import is_locked, read_json, write_json
from nbfinetune.runs.folder import Attempt, RunFolder

State = Literal["queued", "running", "finished", "failed", "stopped"]


@dataclass(frozen=True)
class Status:
    state: State
    error: str | None = None
    """For a failed run: the cause, in a line or a few."""
    traceback: str | None = None
    bad_input: bool = False
    """Whether the cause lies in the recipe or the data."""

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


def status_of(folder: RunFolder) -> Status:
    attempts = folder.attempts()
    if not attempts:
        return Status("failed", "The run was never started. Resume it.")
    last = attempts[-1]
    # In this order: the supervisor writes exit.json before it lets go of the lock.
    alive = is_locked(last.alive)
    if end := read_json(last.exit):
        return Status(end["state"], end["error"], end["traceback"], end["bad_input"])
    if alive:
        return Status("running" if last.claim.exists() else "queued")
    return Status(
        "failed",
        "The run's processes ended without a word: they were killed, or the machine went down. "
        f"`nbfinetune resume {folder.name}` goes on from the last checkpoint.",
    )


def request_stop(attempt: Attempt, force: bool = False) -> None:
    """The ranks see the request at their next step. With `force` they are killed, with no checkpoint."""
    attempt.stop_request.parent.mkdir(exist_ok=True)
    write_json(attempt.stop_request, {"force": force})
