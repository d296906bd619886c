"""Reads the ranks' pulses, says which rank holds the run up, and ends a run that stays held up."""

import signal
import time

from nbfinetune.runs.events import EventLog
from nbfinetune.runs.failure import Failure, log_tail
from nbfinetune.runs.folder import Attempt
from nbfinetune.runs.pulse import Patience, Pulse
from nbfinetune.supervisor.workers import Worker


class HangWatch:
    def __init__(
        self, attempt: Attempt, patience: Patience, world_size: int, ranks_here: list[Worker], log: EventLog
    ) -> None:
        self._attempt, self._patience, self._here, self._log = attempt, patience, ranks_here, log
        self._pulses: dict[int, Pulse | None] = dict.fromkeys(range(world_size))
        self._silence = dict.fromkeys(range(world_size), 0.0)
        self._looked, self._watched = time.monotonic(), 0.0
        self._named: list[int] = []

    def look(self) -> Failure | None:
        """The failure, once the hang has lasted for the timeout."""
        patience = self._patience
        if (passed := time.monotonic() - self._looked) < patience.period:
            return None
        self._looked += passed
        self._read(min(passed, 2 * patience.period))  # time in which the machine slept does not count
        live = {rank: pulse for rank, pulse in self._pulses.items() if not (pulse and pulse.ended)}
        stills = [pulse.still for pulse in live.values() if pulse]
        held = min(max([0, *stills, *(self._silence[rank] for rank in live)]), self._watched)
        culprits = self._culprits(live) if held >= patience.warning else []
        if culprits and patience.ends_run and held >= patience.timeout:
            error = (
                f"{self._what(culprits, held)}, so the run was ended. `nbfinetune resume {self._name}` "
                "goes on from the last checkpoint. If it was only slow, raise train.ddp_timeout."
            )
            return Failure(error, self._where(culprits[0]), time=time.time())
        if culprits and culprits != self._named:
            limit = (
                f"The run is ended after {patience.timeout:.0f} s (train.ddp_timeout). " * patience.ends_run
            )
            self._log.note(
                f"{self._what(culprits, held)}. {limit}To end it now: nbfinetune stop {self._name} --force\n"
                + self._where(culprits[0]),
                "error",
            )
        elif self._named and not culprits:
            self._log.note("The run is making progress again.")
        self._named = culprits
        return None

    @property
    def _name(self) -> str:
        return self._attempt.path.parent.parent.name

    def _read(self, passed: float) -> None:
        self._watched += passed
        for rank, before in self._pulses.items():
            self._pulses[rank] = pulse = Pulse.read(self._attempt.pulse(rank)) or before
            self._silence[rank] = self._silence[rank] + passed if pulse == before else 0.0

    def _is_silent(self, rank: int) -> bool:
        return self._silence[rank] >= self._patience.warning / 2

    def _culprits(self, live: dict[int, Pulse | None]) -> list[int]:
        if silent := list(filter(self._is_silent, live)):
            return silent
        pulses = {rank: pulse for rank, pulse in live.items() if pulse}
        ahead = max(pulse.collectives for pulse in pulses.values())
        if behind := [rank for rank, pulse in pulses.items() if pulse.collectives < ahead]:
            return behind
        # The user's own code may well wait for something.
        still = [rank for rank, pulse in pulses.items() if pulse.still >= self._patience.warning / 2]
        return still if self._patience.ends_run else []

    def _what(self, ranks: list[int], held: float) -> str:
        who = f"Rank {ranks[0]} has" if len(ranks) == 1 else f"Ranks {', '.join(map(str, ranks))} have"
        return f"{who} held the run up for {held:.0f} s"

    def _where(self, rank: int) -> str:
        if not (pulse := self._pulses[rank]):
            return f"Rank {rank} has not started."
        if not self._is_silent(rank):
            return f"Rank {rank} is at:\n{pulse.stack}"
        if rank < len(self._here):  # the first node has the first ranks
            self._here[rank].process.send_signal(signal.SIGUSR2)
            time.sleep(0.5)
            _, _, stack = log_tail(self._attempt.stack(rank), size=20_000).rpartition("first):\n")
            if stack:
                return f"Rank {rank} is at:\n" + "\n".join(stack.splitlines()[:12][::-1])
        return f"Rank {rank} does not answer. It was last seen at:\n{pulse.stack}"
