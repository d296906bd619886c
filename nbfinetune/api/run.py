"""A handle on a run. It knows only which run it is: everything else is read from the run's folder.

Showing a run needs no recipe, whose schema is over half of the time that imports would take. So here and in
what this imports, whatever brings the schema is imported where it is used.
"""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nbfinetune import hooks
from nbfinetune.api.charts import figure
from nbfinetune.api.explore import Exploring
from nbfinetune.api.exports import Checkpoint, say
from nbfinetune.api.results import results_of
from nbfinetune.errors import InputError, RunError
from nbfinetune.launch.auto_register import registration_problem, start_registrar
from nbfinetune.launch.follower import catch_up, start_follower
from nbfinetune.runs.events import History
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.rollouts import all_rollouts
from nbfinetune.runs.status import State, Status, status_of

if TYPE_CHECKING:
    import pandas
    import plotly.graph_objects

    from nbfinetune.launch.team import Team
    from nbfinetune.recipe import Recipe

_POLL_SECONDS = 0.1


class Run(Exploring):
    """`Run(name)` attaches to a run, whoever started it and whether or not it has ended."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._place = RunFolder.open(name)
        self._created = self._place.created()
        self._history: History | None = None
        self._revive_mirror()

    @property
    def _is_removed(self) -> bool:
        return self._place.created() != self._created

    @property
    def _folder(self) -> RunFolder:
        """Never that of a later run with the same name."""
        if self._is_removed:
            raise InputError(f"The run {self.name} has been removed.")
        return self._place

    @property
    def name(self) -> str:
        return self._place.name

    @property
    def folder(self) -> Path:
        return self._place.path

    @property
    def recipe(self) -> "Recipe":
        return self._folder.recipe()

    @property
    def status(self) -> State:
        """`queued`, `running`, `finished`, `failed` or `stopped`."""
        return status_of(self._folder).state

    @property
    def error(self) -> str | None:
        """Why the run failed."""
        return status_of(self._folder).error

    @property
    def output(self) -> Path | None:
        """The adapter, or the fully tuned model, once the run has finished or stopped."""
        return self._folder.output if self._folder.output.is_dir() else None

    @property
    def metrics(self) -> "pandas.DataFrame":
        """One row for each logged step. Step 0 holds the eval loss before training, if there is one."""
        import pandas

        self._history = self._history or History(self._folder)
        self._history.update()
        rows = list(self._history.rows.values())
        return pandas.DataFrame(
            rows, columns=list(dict.fromkeys(["step", "loss", *(k for r in rows for k in r)]))
        )

    @property
    def rollouts(self) -> "pandas.DataFrame":
        """For a GRPO run: one row for each completion so far, with its step, prompt and rewards."""
        import pandas

        rows = [
            {"step": step, "group": number, "prompt": group["prompt"], **one}
            | {f"rewards/{name}": value for name, value in one["rewards"].items()}
            | {f"extras/{name}": value for name, value in one.get("extras", {}).items()}
            for step, groups in all_rollouts(self._folder).items()
            for number, group in enumerate(groups)
            for one in group["completions"]
        ]
        first = ["step", "group", "prompt", "completion", "reward", "tokens", "truncated"]
        parts = dict.fromkeys(key for row in rows for key in row if "/" in key)
        table = pandas.DataFrame(rows, columns=[*first, *parts])
        return table.astype({key: float for key in table if key.startswith("reward")})

    def results(self) -> list[Any]:
        """For a run of your own code: waits, and returns what each rank returned."""
        return results_of(self.wait()._folder)

    def figure(self) -> "plotly.graph_objects.Figure":
        """The charts as they stand, as an ordinary Plotly figure."""
        return figure(self._folder)

    def wait(self, timeout: float | None = None) -> Self:
        """Returns when the run has ended, and raises if it failed. An interrupt ends the waiting only."""
        status = self._until_ended(timeout)
        if status.state == "failed":
            error = f"The run {self.name} failed. {status.error}"
            raise Failure(error, status.traceback, status.bad_input).exception()
        if problem := registration_problem(self._folder):
            raise RunError(problem)
        if problem := catch_up(self._folder):
            say(f"MLflow does not have all of {self.name} yet: {problem}. The next wait() sends the rest.")
        return self

    def stop(self, wait: bool = True, force: bool = False) -> None:
        """Ends the run with a checkpoint at the step reached. `force` ends it at once, with none."""
        from nbfinetune.launch.attempt import stop_attempt
        from nbfinetune.launch.slurm import wait_until_gone

        asked = None
        while not (status := status_of(self._folder)).ended:
            # Again at each change: Slurm may requeue the job just as the request arrives.
            if asked != (asked := (status.state, len(self._folder.attempts()))):
                stop_attempt(self._folder, force)
            self._revive_mirror()
            if not wait:
                return
            time.sleep(_POLL_SECONDS)
        if asked:
            wait_until_gone(self._folder.attempts()[-1])

    def resume(self, **compute: Any) -> Self:
        """Goes on, in the background, from the last whole checkpoint, on the data that the run began with.

        Keys of `compute:`, such as `gpus=4` or `slurm={"time": "8:00:00"}`, change where it trains.
        """
        return self._resume(compute)

    def fork(self, step: Checkpoint = None, *, name: str | None = None, **changes: Any) -> "Run":
        """Starts a run from a checkpoint, optimizer included, and returns it. By default from the last.

        `changes` are recipe keys: `max_steps=200`, `learning_rate=1e-5`, `data="more.jsonl"`, `exclude=rows`.
        Steps go on being counted from the parent's start.
        """
        from nbfinetune.api.fork import fork_run

        return Run(fork_run(self._folder, step, name, changes).path)

    def _resume(self, compute: dict[str, Any], team: "Team | None" = None) -> Self:
        from nbfinetune.runs.removal import kept

        with kept(self._folder):
            self._start_again(compute, team)
        start_follower(self._folder)
        start_registrar(self._folder)
        return self

    def _start_again(self, compute: dict[str, Any], team: "Team | None") -> None:
        from nbfinetune.launch.attempt import resume_attempt
        from nbfinetune.launch.checks import check_no_secrets
        from nbfinetune.launch.ssh.client import start_on_host
        from nbfinetune.plan.moving import changed_compute

        number = len(self._folder.attempts()) + 1  # before the status, so that two resumes collide
        if (state := self.status) not in ("failed", "stopped"):
            more = " To train it longer, fork it: run.fork(max_steps=...)."
            raise InputError(f"The run {self.name} is {state}.{more if state == 'finished' else ''}")
        if moved := changed_compute(self._folder, compute) if compute else None:
            check_no_secrets(moved)
        if self._folder.remote.exists():
            start_on_host(self._folder, number, read_json(self._folder.attempt(1).start), moved)
        else:
            resume_attempt(self._folder, number, moved, team)

    def _revive_mirror(self) -> None:
        if self._folder.remote.exists():
            from nbfinetune.launch.ssh.client import revive_mirror

            revive_mirror(self._folder)

    def _await_result(self, of_a_checkpoint: bool) -> None:
        self._folder.recipe()  # refuses a run of the user's own code
        if not status_of(self._folder).ended:
            self._report(f"Waiting for {self.name} to end.")
        failed = self._until_ended().state == "failed"
        if of_a_checkpoint and self._folder.plan_file.is_file():
            return  # a run that failed may well have a good one
        if failed:
            self.wait()
        if self.output is None:
            raise InputError(f"The run {self.name} was stopped before it had a result. Resume it first.")

    def _await_plan(self) -> None:
        self._until_ended(or_exists=self._folder.plan_file)
        if not self._folder.plan_file.exists():
            self._await_result(False)  # it says why there is none

    def _until_ended(self, timeout: float | None = None, or_exists: Path | None = None) -> Status:
        began = time.monotonic()
        try:
            while not (status := status_of(self._folder)).ended and not (or_exists and or_exists.exists()):
                if timeout is not None and time.monotonic() - began > timeout:
                    raise TimeoutError(f"The run {self.name} is still {status.state} after {timeout} s.")
                self._revive_mirror()
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The run goes on. To stop it: nbfinetune.Run({self.name!r}).stop()")
            raise
        return status

    def __fspath__(self) -> str:
        return str(self._folder.path)

    def __repr__(self) -> str:
        if self._is_removed:
            return f"<Run {self.name}: removed>"
        status = status_of(self._folder)
        return f"<Run {self.name}: {status.state}{f'. {status.detail}' if status.detail else ''}>"

    def _ipython_display_(self) -> None:
        hooks.show(self)
