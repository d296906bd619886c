"""Successive halving: at each evaluation, a sweep's runs in the worse half stop.

A run is compared with all that have had as many evaluations. Runs that share a device wait for each other,
so exactly half go on. Any other is judged as it arrives, as in ASHA (Li et al., 2020).
"""

import math
from dataclasses import dataclass
from typing import Self

from nbfinetune.runs.events import EventLog, History, eval_cost
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.sweeps import Member, members


def eval_costs(folder: RunFolder) -> list[float]:
    """Of each evaluation since training began."""
    history = History(folder, most_samples=1, most_steps=1)
    return [eval_cost(history.rows[step]) for step in history.evaluated if step]


@dataclass(frozen=True)
class Halving:
    folder: RunFolder
    member: Member

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        """None also for a run that was halved and has been resumed by hand: it trains to its end."""
        member = Member.of(folder)
        was_halved = any(attempt.halved.exists() for attempt in folder.attempts())
        return cls(folder, member) if member and member.halving and not was_halved else None

    def stops(self, attempt: Attempt, log: EventLog) -> bool:
        """Call it after an evaluation. If the run is to stop, that is recorded."""
        every = {n: eval_costs(run) for n, run in members(self.folder.path.parent, self.member.sweep).items()}
        count = len(every[self.member.number])
        ranked = sorted((costs[count - 1], n) for n, costs in every.items() if len(costs) >= count > 0)
        place = next((place for place, (_, n) in enumerate(ranked, 1) if n == self.member.number), 0)
        if place <= math.ceil(len(ranked) / 2):
            return False
        attempt.halved.touch()
        log.note(
            f"Stopped by halving: at evaluation {count} it was number {place} of {len(ranked)} runs. "
            "Resume it to train it to the end."
        )
        return True
