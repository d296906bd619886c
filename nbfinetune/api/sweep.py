"""A handle on a sweep. Like a Run it holds no state: its runs queue by themselves."""

import itertools
import time
from typing import Any, Self

from nbfinetune.api.compare import Comparison
from nbfinetune.api.run import Run
from nbfinetune.errors import InputError, NbfinetuneError
from nbfinetune.runs.folder import home
from nbfinetune.runs.status import State, status_of
from nbfinetune.runs.sweeps import Member, joint_state, members


class Sweep(Comparison):
    """`Sweep(name)` attaches to the runs that a recipe with `sweep:` started."""

    def __init__(self, name: str) -> None:
        if not (folders := members(home() / "runs", name)):
            raise InputError(
                f"There is no sweep named {name!r} in {home()}. `nbfinetune ls` lists a sweep's runs as "
                "NAME.1, NAME.2 and so on."
            )
        super().__init__([Run(folder.path) for folder in folders.values()])
        self._name = name

    @property
    def name(self) -> str:
        assert self._name
        return self._name

    @property
    def status(self) -> State:
        """As a Run's. It is `failed` only if every run has failed."""
        return joint_state(status_of(run._folder) for run in self.runs)

    def wait(self, timeout: float | None = None) -> Self:
        """Returns when every run has ended. Raises only if all of them failed."""
        began, failures = time.monotonic(), []
        for run in self.runs:
            try:
                run.wait(None if timeout is None else max(timeout - (time.monotonic() - began), 0))
            except NbfinetuneError as error:
                failures.append(error)
            except TimeoutError:
                raise TimeoutError(f"The sweep {self.name} is still going after {timeout} s.") from None
            except KeyboardInterrupt as interrupt:
                interrupt.__notes__ = [
                    f"The sweep goes on. To stop it: nbfinetune.Sweep({self.name!r}).stop()"
                ]
                raise
        if failures and len(failures) == len(self.runs):
            raise failures[0]
        return self

    def stop(self, wait: bool = True, force: bool = False) -> None:
        """Stops every run, each with a checkpoint if it has begun."""
        # The last first, or the next in the queue would take the place of one that stops.
        for run in reversed(self.runs):
            run.stop(wait=False, force=force)
        for run in self.runs if wait else []:
            run.stop(force=force)

    def resume(self, **compute: Any) -> Self:
        """Goes on with the runs that were stopped, but not by halving, or have failed. See Run.resume."""
        from nbfinetune.launch.team import teams_for

        statuses = {run: status_of(run._folder) for run in self.runs}
        unfinished = [
            r for r, s in statuses.items() if s.state in ("stopped", "failed") and not (s.pending or s.halved)
        ]
        if not unfinished:
            raise InputError(f"The sweep {self.name} is {self.status}, and has no run to resume.")
        member = Member.of(unfinished[0]._folder)
        recipes = [] if compute else [run.recipe for run in unfinished]
        with teams_for(recipes, member.at_once if member else None) as teams:
            for run, team in itertools.zip_longest(unfinished, teams):
                run._resume(compute, team)
        return self


def run_or_sweep(name: str) -> Run | Sweep:
    try:
        return Run(name)
    except InputError:
        if members(home() / "runs", name):
            return Sweep(name)
        raise
