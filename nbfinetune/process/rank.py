"""python -m nbfinetune.process.rank RUN_FOLDER ATTEMPT: one rank, started by the supervisor."""

import gc
import os
import signal
import sys
import threading
from pathlib import Path

from nbfinetune.compat import hide_deepspeed, hide_what_fast_never_uses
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
    from nbfinetune.train.loop import train

    plan = Plan.read(folder)
    if plan and plan.engine == "fast" and not recipe.train.report_to:
        hide_what_fast_never_uses()
    if (plan or recipe).engine != "unsloth":
        import peft  # noqa: F401
        from transformers import Trainer  # noqa: F401
    gc.freeze()
    gc.enable()

    if _STARTED_OVER not in os.environ:
        go.wait()
    if Plan.of(folder).engine == "unsloth" and "transformers" in sys.modules:
        # `auto` has turned out to mean Unsloth, which must be imported first.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the pulse's handler is lost on the way
        os.execve(sys.executable, sys.orig_argv, os.environ | {_STARTED_OVER: "1"})
    train(folder, attempt)


if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    this = run.attempt(int(sys.argv[2]))
    run_worker(lambda go: main(run, this, go), this.error(f"rank-{os.environ.get('RANK', 0)}"))
