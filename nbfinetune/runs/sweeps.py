"""A sweep on disk: ordinary runs called NAME.1, NAME.2 and so on, each with a file that says so."""

import glob
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import State, Status

WAITING = "waiting for its turn"


@dataclass(frozen=True)
class Member:
    sweep: str
    number: int
    at_once: int | None
    """How many of the sweep's runs may train together. None leaves that to Slurm, or to the GPUs' locks."""
    halving: bool = False

    def write(self, folder: RunFolder) -> None:
        write_json(folder.sweep, asdict(self))

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        fields = read_json(folder.sweep)
        return cls(**fields) if fields else None


def members(runs: Path, sweep: str) -> dict[int, RunFolder]:
    """The runs of a sweep that have not been removed, by their numbers and in that order."""
    found = {}
    for path in runs.glob(f"{glob.escape(sweep)}.*/sweep.json") if "/" not in sweep else []:
        member = Member.of(folder := RunFolder(path.parent))
        if member and member.sweep == sweep and folder.info.exists():
            found[member.number] = folder
    return dict(sorted(found.items()))


def joint_state(statuses: Iterable[Status]) -> State:
    """A setting that fails is one of a sweep's results, so the sweep fails only if all of them do.

    So is one that halving has stopped.
    """
    states = [(status.state, status.halved) for status in statuses]
    seen = {state for state, halved in states if not halved} or {state for state, _ in states}
    order: tuple[State, ...] = ("running", "queued", "stopped", "finished")
    return next((state for state in order if state in seen), "failed")
