"""python -m nbfinetune.process.rank RUN_FOLDER ATTEMPT: one rank, started by the supervisor."""

import gc
import os
import signal
import sys
import threading
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from nbfinetune.compat import hide_deepspeed, hide_what_fast_never_uses
from nbfinetune.errors import RunError
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.strategy import DEEPSPEED, asked_strategy
from nbfinetune.process.heartbeat import pulse
from nbfinetune.process.lifeline import run_worker
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.pulse import Patience

_STARTED_OVER = "NBFINETUNE_STARTED_OVER"


def main(folder: RunFolder, attempt: Attempt, go: threading.Event) -> None:
    with pulse(attempt, Patience.of(folder.asked())):
        if folder.function_file.exists():
            from nbfinetune.user_code.call import call_function

            call_function(folder, attempt, go)
        else:
            _train_recipe(folder, attempt, go)


def _train_recipe(folder: RunFolder, attempt: Attempt, go: threading.Event) -> None:
    # Imports make a million objects that never die. Looking through them again and again costs seconds
    # here, and would later hold up a training step for longer than the step takes.
    gc.disable()
    recipe = folder.recipe()
    if asked_strategy(recipe.compute) not in DEEPSPEED:
        hide_deepspeed()
    plan = Plan.read(folder)
    if plan and plan.engine == "fast" and not recipe.train.report_to:
        hide_what_fast_never_uses()
    if (plan or recipe).engine != "unsloth":
        import_module("nbfinetune.train.loop")
    gc.freeze()
    gc.enable()

    if _STARTED_OVER not in os.environ:
        go.wait()
    if Plan.of(folder).engine == "unsloth" and "transformers" in sys.modules:
        # `auto` has turned out to mean Unsloth, which must be imported first.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the pulse's handler is lost on the way
        os.execve(sys.executable, sys.orig_argv, os.environ | {_STARTED_OVER: "1"})
    _join_and_train(folder, attempt)


def _join_and_train(folder: RunFolder, attempt: Attempt) -> None:
    from nbfinetune.train.advice import memory_advice
    from nbfinetune.train.group import Group
    from nbfinetune.train.job import Job

    # The supervisor's timeout comes first, since it can say which rank is at fault.
    timeout = timedelta(seconds=Patience.of(folder.recipe()).timeout + 60)
    job = Job.open(folder, attempt, Group.join(Plan.of(folder).device, timeout))
    job.log.phase("loading")
    if job.plan.engine == "unsloth":
        import_module("nbfinetune.train.engines.unsloth")
    from nbfinetune.train.loop import train

    try:
        train(job)
    except Exception as error:
        if advice := memory_advice(error, job):
            raise RunError(f"Rank {job.group.rank} {advice}") from error
        raise


if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    this = run.attempt(int(sys.argv[2]))
    run_worker(lambda go: main(run, this, go), this.error(f"rank-{os.environ.get('RANK', 0)}"))
