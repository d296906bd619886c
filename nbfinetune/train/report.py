"""Turns the loop's progress into events and log lines, and refuses a loss that is not a number."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks

from nbfinetune.errors import RunError
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.events import metrics_line
from nbfinetune.runs.step_files import append_line
from nbfinetune.train.device import Download
from nbfinetune.train.job import Job


@dataclass(frozen=True)
class _Entry:
    """The steps of one point of the loss curve."""

    steps: range
    learning_rate: float
    names: list[str]
    values: Download
    """One for each name, and then the rows' losses."""
    weights: list[int]


class Report:
    """On a GPU a step is logged while the next one runs.

    If the host waited for each loss, the GPU would then wait for the host: about 5% of a 3B model's time.
    """

    def __init__(self, job: Job, arguments: Any, model: Any, step: int) -> None:
        self._job, self._arguments = job, arguments
        self._step = self._logged_step = step
        self._unlogged: list[tuple[str, Tensor]] = []
        self._row_losses: list[Tensor] = []
        self._weights: list[int] = []
        self._waiting: _Entry | None = None
        self._high_losses = 0
        if not job.goes_on:
            job.log.write("start", step=step, max_steps=job.plan.max_steps)
        if not job.goes_on and TASKS[job.plan.task].classifies and not job.eval_rows:
            job.log.note(
                "No rows are held out, so accuracy is known only for the training rows. For accuracy on new "
                "rows, macro F1 and the confusion matrix, give eval data (`eval: 0.1` under `data:`)."
            )
        os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(job.folder.tensorboard))
        services = [] if job.group.rank else job.recipe.train.report_to
        self._services, self._model = (
            [kind() for kind in get_reporting_integration_callbacks(services)],
            model,
        )
        self._tell_services("on_train_begin", step)
        job.log.phase("training")
        self._since = time.perf_counter()

    def step(
        self, step: int, metrics: dict[str, Tensor], weights: Iterable[int], learning_rate: float, now: bool
    ) -> None:
        """`weights` are those of the rows' losses."""
        self.flush()
        self._step = step
        if (rows := metrics.pop("rows", None)) is not None:
            self._row_losses.append(rows)
            self._weights += weights
        self._unlogged += metrics.items()
        first = step == 1 and self._arguments.logging_first_step
        if now or first or step % self._job.recipe.train.logging_steps == 0:
            names, values = zip(*self._unlogged, strict=True)
            download = self._job.device.download(torch.cat([torch.stack(values), *self._row_losses]))
            steps = range(self._logged_step, step)
            self._waiting = _Entry(steps, learning_rate, list(names), download, self._weights)
            self._unlogged, self._row_losses, self._weights, self._logged_step = [], [], [], step
        if now or step == 1 or not self._job.device.on_gpu:  # the user is waiting for the first
            self.flush()

    def evaluation(self, metrics: dict[str, Any]) -> None:
        self._write(self._step, **metrics, eval_runtime=time.perf_counter() - self._paused_at)

    @contextmanager
    def pause(self, phase: str) -> Iterator[None]:
        """The time spent inside is no part of the training speed."""
        self.flush()
        self._job.log.phase(phase)
        self._paused_at = time.perf_counter()
        yield
        self._since += time.perf_counter() - self._paused_at
        if self._step < self._job.plan.max_steps and phase != "stopping":
            self._job.log.phase("training")

    def end(self, state: str) -> None:
        self._tell_services("on_train_end", self._step)
        self._job.log.write("end", state=state)
        self._job.group.barrier()
        if "wandb" in self._job.recipe.train.report_to:
            import_module("wandb").finish()

    def flush(self) -> None:
        job, entry, self._waiting = self._job, self._waiting, None
        if not entry:
            return
        values, behind = entry.values()
        rows = [job.schedule.rows(step) for step in entry.steps]
        if entry.weights and job.group.rank == 0:  # before the point that a view will ask about
            append_line(
                job.attempt.row_losses,
                entry.steps.stop,
                steps=[step + 1 for step, own in zip(entry.steps, rows, strict=True) for _ in own],
                rows=[row for own in rows for row in own],
                losses=[float(f"{x:.7g}") if math.isfinite(x) else None for x in values[len(entry.names) :]],
                weights=entry.weights,
            )
        by_name: dict[str, list[float]] = {}
        for name, value in zip(entry.names, values, strict=False):
            by_name.setdefault(name, []).append(value)
        metrics = {name: sum(values) / len(values) for name, values in by_name.items()}
        seconds = max(time.perf_counter() - behind - self._since, 1e-6)
        self._since += seconds
        counted = by_name.get("tokens")  # if the model wrote them itself
        tokens = int(sum(counted or [job.train_rows.lengths[own].sum() for own in rows]))
        metrics |= {
            "grad_norm": by_name["grad_norm"][-1],
            "learning_rate": entry.learning_rate,
            "epoch": (entry.steps.stop - job.plan.first_step) / job.plan.steps_per_epoch,
            "tokens": tokens,
            "tokens_per_second": round(tokens / seconds, 1),
            "step_seconds": round(seconds / len(entry.steps), 5),
        }
        self._write(entry.steps.stop, time=time.time() - behind, **metrics, **job.device.metrics())
        # In fp16 a gradient overflows now and then by design, and that step is skipped.
        for key in ("loss",) if job.plan.precision == "fp16" else ("loss", "grad_norm"):
            if not math.isfinite(metrics[key]):
                raise RunError(
                    f"At step {entry.steps.stop} the {key.replace('grad_norm', 'gradient')} became "
                    f"{'NaN' if math.isnan(metrics[key]) else 'infinite'}. Earlier checkpoints are kept. "
                    "Try a lower train.learning_rate, or a warm-up."
                )
        self._watch(metrics["loss"], entry.steps.stop)

    def _watch(self, loss: float, step: int) -> None:
        train = self._job.recipe.train
        self._high_losses = self._high_losses + 1 if loss > (train.loss_watchdog_threshold or math.inf) else 0
        if self._high_losses >= train.loss_watchdog_patience:
            raise RunError(
                f"At step {step} the loss had been above {train.loss_watchdog_threshold:g} for "
                f"{self._high_losses} logged step(s) in a row. Try a lower train.learning_rate, or raise "
                "train.loss_watchdog_threshold."
            )

    def _write(self, step: int, **metrics: Any) -> None:
        self._job.log.write("metrics", step=step, **metrics)
        if self._job.group.rank == 0:
            print(metrics_line({"step": step, **metrics}, self._job.plan.max_steps))
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        self._tell_services("on_log", step, logs={name: numbers[name] for name in numbers.keys() - {"time"}})

    def _tell_services(self, event: str, step: int, **details: Any) -> None:
        """TensorBoard and Weights & Biases, through Transformers' own callbacks."""
        for service in self._services:
            state = TrainerState(global_step=step, max_steps=self._job.plan.max_steps)
            getattr(service, event)(self._arguments, state, TrainerControl(), model=self._model, **details)
