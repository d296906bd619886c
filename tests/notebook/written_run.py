"""A run folder whose events a test writes itself, for what a real run cannot show on demand."""

import json
import math
import os
import random
import time
from typing import Any

from nbfinetune.data.origins import OriginWriter, origins_of
from nbfinetune.data.rows import Row
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import hold_lock, write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.step_files import append_line

SPIKE = 12_344  # a step that a sketch leaves out


class WrittenRun:
    def __init__(self, name: str, max_steps: int | None = 100) -> None:
        self.folder = RunFolder.create(name)
        self.name, self.max_steps = self.folder.name, max_steps
        self._rng = random.Random(0)
        self.begin(0)
        self.folder.publish()

    def begin(self, step: int) -> None:
        """Starts an attempt."""
        self.step = step
        self.attempt = self.folder.attempt(len(self.folder.attempts()) + 1)
        self.attempt.path.mkdir(parents=True)
        self._lock = hold_lock(self.attempt.alive)
        self.attempt.claim.write_text("{}")
        self.log = EventLog(self.attempt.events)
        self.log.write("start", step=step, max_steps=self.max_steps)
        self.log.phase("training")

    def train(self, steps: int, gpus: int = 0, **fixed: Any) -> None:
        noise = self._rng.random
        with self.attempt.events.open("a") as events, self.attempt.node_events(0).open("a") as node:
            for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
                done, now = self.step / (self.max_steps or 100), int(time.time()) + self.step
                metrics = {
                    "loss": 0.5 + 2 * math.exp(-5 * done) + 0.3 * noise(),
                    "learning_rate": 2e-4 * (1 - done),
                    "grad_norm": 1 + noise(),
                    "tokens_per_second": 9000 + 900 * noise(),
                    "step_seconds": 2.0,
                }
                row = {"kind": "metrics", "time": now, "step": self.step, **metrics, **fixed}
                cards = [
                    {"index": n, "utilization": 90 + 10 * noise(), "memory_gib": 20 + n, "total_gib": 80}
                    for n in range(gpus)
                ]
                sample = {"kind": "hardware", "time": now, "cpu_percent": 90, "memory_gib": 2, "gpus": cards}
                events.write(json.dumps(row) + "\n")
                node.write(json.dumps(sample) + "\n")

    def evaluate(self, loss: float, **scores: Any) -> None:
        self.log.write("metrics", step=self.step, eval_loss=loss, **scores)

    def give_result(self, task: str = "chat", eval_rows: int = 4) -> None:
        """As much of one as a view looks at."""
        data = {"eval_rows": eval_rows, "fingerprint": "f" * 16}
        write_json(self.folder.plan_file, {"model_name": "org/model", "task": task, "data": data})
        self.folder.output.mkdir()

    def end(self, state: str = "finished", error: str | None = None, traceback: str | None = None) -> None:
        end = {"state": state, "error": error, "traceback": traceback, "bad_input": False}
        write_json(self.attempt.exit, end)
        os.close(self._lock)


def ended_run(name: str, steps: int, state: str = "finished", **fixed: Any) -> WrittenRun:
    run = WrittenRun(name, max_steps=40)
    run.train(steps, **fixed)
    run.end(state)
    return run


def long_run_with_a_spike(name: str, steps: int = 20_000, gpus: int = 0) -> WrittenRun:
    run = WrittenRun(name, max_steps=2 * steps)
    run.train(SPIKE - 1, gpus)
    run.train(1, gpus, loss=50.0)
    run.train(steps - SPIKE, gpus)
    return run


def plant_rows(run: WrittenRun, culprit: str) -> None:
    """Two rows for each step so far. Line 3 is in the spike's step alone."""
    staged = run.folder.data / "staged"
    staged.parent.mkdir()
    writer = OriginWriter(staged)
    for line, answer in enumerate(("fine", "good", culprit), 1):
        writer.add(Row("rows.jsonl, line", line, answer), f"Question {line}", answer, "")
    writer.close()
    origins_of(staged).rename(run.folder.sources)
    for step in range(1, run.step + 1):
        rows, losses = ([0, 2], [1.0, 99.0]) if step == SPIKE else ([0, 1], [1.0, 1.0])
        append_line(run.attempt.row_losses, step, steps=[step] * 2, rows=rows, losses=losses, weights=[5, 5])
