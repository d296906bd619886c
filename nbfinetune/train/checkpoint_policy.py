"""Decides when to evaluate, checkpoint and stop."""

import time

from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.halving import Halving
from nbfinetune.train.job import Job

SAVE_AFTER_SECONDS = 540  # so that a crash costs under 10 minutes


class CheckpointPolicy:
    def __init__(self, job: Job, eval_losses: dict[int, float]) -> None:
        self._job, self.eval_losses = job, eval_losses
        self._saved_at = time.monotonic()
        self.evaluates = self.saves = self.ends = False
        """What is to follow the latest step."""
        self.stopped = False
        """Whether training ends at the user's request, or at Slurm's."""
        self.pauses = False
        """Whether it ends only to give the device to another run of its sweep."""
        self._began, self._halving = self._saved_at, Halving.of(job.folder)

    def after_step(self, step: int) -> None:
        job, plan = self._job, self._job.plan
        last = step == plan.max_steps
        # Files and clocks differ between ranks, so the ranks act on what any of them sees.
        stop, overdue = job.group.sum(
            job.group.rank == 0 and job.attempt.asked_to_end(),
            job.recipe.train.save_strategy != "no" and time.monotonic() - self._saved_at > SAVE_AFTER_SECONDS,
        )
        self.stopped = self.ends = bool(stop and not last)
        self.evaluates = bool(plan.eval_steps and (last or step % plan.eval_steps == 0))
        if job.turn and not (last or stop):
            is_over = time.monotonic() - self._began > job.turn.seconds(self._began)
            self.pauses = self.ends = self.evaluates if self._halving else is_over
        self.saves = bool(last or self.ends or overdue or (plan.save_steps and step % plan.save_steps == 0))

    def after_evaluation(self, step: int, loss: float) -> None:
        train = self._job.recipe.train
        self.eval_losses[step] = loss
        losses = list(self.eval_losses.values())
        since_best = len(losses) - 1 - losses.index(min(losses))
        if since_best == 0 and (train.save_strategy != "no" or train.load_best_model_at_end):
            self.saves = True
        patience = train.early_stopping_patience
        if patience and since_best >= patience and step < self._job.plan.max_steps:
            self.ends, self.saves, self.stopped, self.pauses = True, True, False, False
            self._job.log.note(
                f"Ended early at step {step}: {since_best} evaluation(s) brought no "
                f"{'better eval score' if TASKS[self._job.plan.task].on_policy else 'lower eval loss'}."
            )
        elif self._halving and not (self._job.turn or self.ends or step == self._job.plan.max_steps):
            job = self._job
            if job.group.sum(job.group.rank == 0 and self._halving.stops(job.attempt, job.log))[0]:
                self.ends = self.saves = self.stopped = True

    def after_saving(self) -> None:
        self._saved_at = time.monotonic()
