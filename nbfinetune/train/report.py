"""Turns the Trainer's progress into events and log lines, and refuses a loss that is not a number."""

import math
import time
from typing import Any

import torch
from transformers import TrainerCallback

from nbfinetune.errors import RunError
from nbfinetune.runs.events import metrics_line
from nbfinetune.train.job import Job

_FROM_TRAINER = (
    "loss",
    "learning_rate",
    "grad_norm",
    "epoch",
    "accuracy",
    "reward_margin",
    "reward_accuracy",
)


class Report(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._logged_step = 0
        self._since = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._job.log.write("start", step=state.global_step, max_steps=self._job.plan.max_steps)
        self._logged_step = state.global_step
        if self._job.plan.task == "classify" and not self._job.eval_rows:
            self._job.log.note(
                "No rows are held out, so accuracy is known only for the training rows. For accuracy on new "
                "rows, macro F1 and the confusion matrix, give eval data (`eval: 0.1` under `data:`)."
            )
        self._carry_on(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = state.global_step / self._job.plan.steps_per_epoch

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        seconds = max(time.perf_counter() - self._job.clock.behind - self._since, 1e-6)
        self._since += seconds
        steps, self._logged_step = range(self._logged_step, state.global_step), state.global_step
        seconds = max(seconds - sum(self._job.clock.aside.pop(step, 0) for step in steps), 1e-6)
        tokens = sum(int(self._job.train_rows.lengths[self._job.schedule.rows(step)].sum()) for step in steps)
        metrics = {key: logs[key] for key in _FROM_TRAINER if key in logs}
        metrics |= {
            "tokens": tokens,
            "tokens_per_second": round(tokens / seconds, 1),
            "step_seconds": round(seconds / len(steps), 5),
        }
        if self._job.plan.device == "cuda":
            metrics["peak_memory_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 3)
        self._tell(step=state.global_step, time=time.time() - self._job.clock.behind, **metrics)
        # In fp16 a gradient overflows now and then by design, and that step is skipped.
        for key in ("loss",) if self._job.plan.precision == "fp16" else ("loss", "grad_norm"):
            if not math.isfinite(metrics.get(key, 0)):
                raise RunError(
                    f"At step {state.global_step} the {key.replace('grad_norm', 'gradient')} became "
                    f"{'NaN' if math.isnan(metrics[key]) else 'infinite'}. Earlier checkpoints are kept. "
                    "Try a lower train.learning_rate, or a warm-up."
                )

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        self._tell(step=state.global_step, **metrics)
        self._carry_on(state)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._carry_on(state)

    def _tell(self, **row: Any) -> None:
        self._job.log.write("metrics", **row)
        if not self._job.group.rank:
            print(metrics_line(row, self._job.plan.max_steps))

    def _carry_on(self, state: Any) -> None:
        """The time spent evaluating and saving is no part of the training speed."""
        self._since = time.perf_counter()
        if state.global_step < self._job.plan.max_steps:
            self._job.log.phase("training")
