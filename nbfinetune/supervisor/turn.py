"""Holds a run of a sweep back until there is room for it. No process owns the sweep, so none can be lost."""

import time

from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.runs.sweeps import WAITING, Member, members


def wait_for_turn(folder: RunFolder, attempt: Attempt, log: EventLog) -> bool:
    """False if the run was stopped while it waited."""
    member, waiting = Member.of(folder), False
    if member is None or member.at_once is None:
        return True
    while not attempt.stop_request.exists():
        if (ahead := _ahead(folder, member)) < member.at_once:
            return True
        if not waiting:
            waiting = True
            log.phase(WAITING)
        # Those far back in the queue look less often: each look reads the status of every other run.
        for _ in range(2 + 4 * (ahead - member.at_once)):
            if not attempt.stop_request.exists():
                time.sleep(0.25)
    return False


def has_turn(folder: RunFolder) -> bool:
    member = Member.of(folder)
    return member is None or member.at_once is None or _ahead(folder, member) < member.at_once


def _ahead(folder: RunFolder, member: Member) -> int:
    """Runs that share a process count as one."""
    ahead = set()
    for number, other in members(folder.path.parent, member.sweep).items():
        state = status_of(other).state
        # A later run is training if this one has been resumed.
        if state == "running" or (state == "queued" and number < member.number):
            ahead.add(_team_of(other) or number)
    return len(ahead - {_team_of(folder)})


def _team_of(folder: RunFolder) -> str | None:
    return (read_json(folder.attempts()[-1].start) or {}).get("team")
