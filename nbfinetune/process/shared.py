"""python -m nbfinetune.process.shared ORDER REPLY: prepares and trains the runs of supervisor/team.py.

At each byte on its input it does what the file ORDER says, and then writes the file REPLY.
"""

import gc
import os
import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

from nbfinetune.compat import hide_deepspeed
from nbfinetune.errors import RunError
from nbfinetune.process.heartbeat import pulse
from nbfinetune.process.lifeline import run_worker
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.pulse import Patience


def main(orders: Path, replies: Path, go: threading.Event) -> None:
    hide_deepspeed()
    gc.disable()  # see rank.py
    from nbfinetune.prepare.run import prepare_run
    from nbfinetune.train import loop, turns  # noqa: F401

    gc.freeze()
    gc.enable()
    base = turns.SharedBase()
    while go.wait():
        go.clear()
        order = read_json(orders)
        attempt = (folder := RunFolder(Path(order["run"]))).attempt(order["attempt"])
        with attempt.log(order["process"]).open("ab") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        state = None
        try:
            if order["process"] == "prepare":
                prepare_run(folder, attempt)
            else:
                with pulse(attempt, Patience.of(folder.recipe())):
                    state = _take_turn(folder, attempt, turns.Turn(base, order["is_later"]))
        except BaseException as error:
            Failure.of(error).write(attempt.error(order["process"]))
            raise
        gc.collect()
        write_json(replies, {"state": state})


def _take_turn(folder: RunFolder, attempt: Attempt, turn: Any) -> str | None:
    from nbfinetune.train.advice import memory_advice
    from nbfinetune.train.group import Group
    from nbfinetune.train.job import Job
    from nbfinetune.train.loop import train

    group = Group.join(read_json(attempt.start)["device"], timedelta(0))
    group.device.start_afresh()
    job = Job.open(folder, attempt, group, turn)
    if not turn.is_later:
        job.log.phase("loading")
    try:
        return train(job)
    except Exception as error:
        if advice := memory_advice(error, job):
            raise RunError(f"Rank 0 {advice}") from error
        raise


if __name__ == "__main__":
    order_file, reply_file = map(Path, sys.argv[1:])
    run_worker(lambda go: main(order_file, reply_file, go), reply_file.with_name("error.json"))
