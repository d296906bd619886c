"""Logs each step's loss while the GPU works on the next.

The Trainer reads the loss as soon as a step is launched. So the host waits for the GPU, and then the GPU
waits for the host to launch the next step: about 5% of a 3B model's time.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainerCallback


@dataclass(frozen=True)
class _Entry:
    step: int
    epoch: float
    learning_rate: float
    loss_and_norm: torch.Tensor
    """On the host, but not to be read before ..."""
    ready: torch.cuda.Event | None


class LateLog(TrainerCallback):
    """It must come after the callbacks that decide what happens at a step's end."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._losses: list[torch.Tensor] = []
        self._gradient_norm, self._learning_rate = torch.zeros(()), 0.0
        self._waiting: deque[_Entry] = deque()
        self._idle: torch.cuda.Stream | None = None

    def note(self, loss: torch.Tensor, gradient_norm: torch.Tensor) -> None:
        self._losses.append(loss)
        self._gradient_norm = gradient_norm
        self._learning_rate = self._trainer.optimizer.param_groups[0]["lr"]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_log:
            control.should_log = False
            values = torch.stack([torch.stack(self._losses).mean(), self._gradient_norm])
            on_host, ready = values.to("cpu", non_blocking=True), None
            if values.is_cuda:
                ready = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            self._losses.clear()
            self._waiting.append(_Entry(state.global_step, state.epoch, self._learning_rate, on_host, ready))
        urgent = control.should_save or control.should_evaluate
        now = state.global_step, state.epoch
        while self._waiting and (urgent or not self._waiting[0].ready or self._waiting[0].step < now[0]):
            entry = self._waiting.popleft()
            self._trainer.job.clock.behind = self._seconds_since(entry.ready) if entry.ready else 0.0
            loss, norm = entry.loss_and_norm.tolist()
            state.global_step, state.epoch = entry.step, entry.epoch  # reporters read the step from there
            self._trainer.log({"loss": loss, "grad_norm": norm, "learning_rate": entry.learning_rate})
            state.global_step, state.epoch = now

    def _seconds_since(self, event: torch.cuda.Event) -> float:
        """Waits for the event. It may have passed long ago, if the host is what holds the steps up."""
        event.synchronize()
        self._idle = self._idle or torch.cuda.Stream()
        now = self._idle.record_event(torch.cuda.Event(enable_timing=True))
        now.synchronize()
        return max(event.elapsed_time(now) / 1000, 0.0)
