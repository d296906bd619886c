"""The callback that decides when to evaluate, checkpoint and stop."""

import time
from typing import Any

from transformers import TrainerCallback

from nbfinetune.progress import Progress
from nbfinetune.runs.checkpoints import Checkpoint, checkpoint_path, mark_complete, prune
from nbfinetune.runs.files import flush_to_disk
from nbfinetune.train.job import Job

SAVE_AFTER_SECONDS = 540  # so that a crash costs under 10 minutes


def eval_losses(state: Any) -> dict[int, float]:
    """By step. They come from the Trainer's state, so a resume has those of its checkpoint."""
    return {
        entry["step"]: entry["eval_loss"]
        for entry in state.log_history
        if "eval_loss" in entry and entry["step"]
    }


def evals_since_best(state: Any) -> int:
    losses = list(eval_losses(state).values())
    return len(losses) - 1 - losses.index(min(losses)) if losses else 0


class Flow(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._saved_at = time.monotonic()
        self.stopped = False
        """Whether training ended at the user's request, or at Slurm's."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job, step = self._job, state.global_step
        Progress.steps += 1
        plan, last = job.plan, step >= job.plan.max_steps
        # Files and clocks differ between ranks, so the ranks act on what any of them sees.
        stop, overdue = job.group.sum(
            job.group.rank == 0 and job.attempt.asked_to_end(),
            job.recipe.train.save_strategy != "no" and time.monotonic() - self._saved_at > SAVE_AFTER_SECONDS,
        )
        if stop and not last:
            self.stopped = control.should_training_stop = True
            job.log.phase("stopping")
        control.should_evaluate = bool(plan.eval_steps and (last or step % plan.eval_steps == 0))
        control.should_save = bool(
            last or stop or overdue or (plan.save_steps and step % plan.save_steps == 0)
        )
        # A checkpoint is only made of a step whose loss has been looked at.
        control.should_log = control.should_log or control.should_save or control.should_evaluate
        if control.should_save and not (control.should_evaluate or self.stopped):
            job.log.phase("saving")

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        train, step = self._job.recipe.train, state.global_step
        if step == 0:
            return
        worse = evals_since_best(state)
        if worse == 0 and (train.save_strategy != "no" or train.load_best_model_at_end):
            control.should_save = True
        if (
            train.early_stopping_patience
            and worse >= train.early_stopping_patience
            and step < state.max_steps
        ):
            control.should_training_stop = control.should_save = True
            self.stopped = False
            self._job.log.note(
                f"Ended early at step {step}: {worse} evaluation(s) brought no lower eval loss."
            )
        if control.should_save:
            self._job.log.phase("saving")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job, step = self._job, state.global_step
        job.group.barrier()
        if job.group.rank == 0:
            flush_to_disk(job.attempt.events)  # a resume from here will not log these steps again
            mark_complete(Checkpoint(checkpoint_path(job.folder, step), step, eval_losses(state).get(step)))
            job.log.write("checkpoint", step=step)
            prune(job.folder, job.recipe.train.save_total_limit)
        job.group.barrier()
        self._saved_at = time.monotonic()
