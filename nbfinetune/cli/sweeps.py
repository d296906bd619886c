"""Following a sweep in a terminal, and comparing runs."""

import shlex
import sys
import time
from typing import Annotated

import typer

from nbfinetune.api.compare import compare as comparison_of
from nbfinetune.api.sweep import Sweep
from nbfinetune.cli.arguments import AsJson
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.summary import summary_of

_STEP_LINE_SECONDS = 10


def follow_sweep(sweep: Sweep) -> None:
    """Prints each run's changes of state, now and then its step, and at the end the table."""
    print(f"Sweep {sweep.name}, of {len(sweep.runs)} runs", flush=True)
    said: dict[str, tuple[str, int, float]] = {}
    try:
        going = True
        while going:
            going = False
            for run in sweep.runs:
                now = summary_of(RunFolder(run.folder))
                going |= now["status"] in ("queued", "running")
                state, step, when = said.get(run.name, ("", 0, 0.0))
                if state != now["status"] or (
                    step != now["step"] and time.time() > when + _STEP_LINE_SECONDS
                ):
                    steps = f"  step {now['step']}/{now['max_steps']}" if now["max_steps"] else ""
                    print(f"{run.name}: {now['status']}{steps}", flush=True)
                    said[run.name] = now["status"], now["step"], time.time()
            time.sleep(0.5 * going)
        print(repr(sweep))
        sweep.wait()
    except KeyboardInterrupt:
        name = shlex.quote(sweep.name)
        print(f"\nThe sweep goes on. To stop it: nbfinetune stop {name}", file=sys.stderr)
        raise typer.Exit(130) from None


def compare(
    names: Annotated[list[str], typer.Argument(help="Runs, or sweeps.", metavar="NAME...")],
    as_json: AsJson = False,
) -> None:
    """List the settings in which runs differ, with their final scores."""
    comparison = comparison_of(*names)
    print(comparison.table.reset_index().to_json(orient="records") if as_json else repr(comparison))
