"""Saves a checkpoint, and resumes from one. Its files have the names that Transformers' Trainer uses."""

import json
from pathlib import Path

import torch
from transformers.trainer_pt_utils import safe_globals

from nbfinetune.runs.checkpoints import (
    TRAINER_STATE,
    Checkpoint,
    checkpoint_path,
    mark_complete,
    prune,
    whole_checkpoints,
)
from nbfinetune.runs.files import flush_to_disk, read_json
from nbfinetune.train.job import Job
from nbfinetune.train.strategies.base import Strategy

_SETTINGS = {"weight_decay", "betas", "eps"}


def _rng_file(job: Job, checkpoint: Path) -> Path:
    return checkpoint / ("rng_state.pth" if job.group.size == 1 else f"rng_state_{job.group.rank}.pth")


def save(job: Job, strategy: Strategy, step: int, eval_losses: dict[int, float]) -> None:
    (path := checkpoint_path(job.folder, step)).mkdir(parents=True, exist_ok=True)
    strategy.save(path)
    torch.save(job.device.rng_state(), _rng_file(job, path))
    job.group.barrier()
    if job.group.rank == 0:
        history = [{"step": at, "eval_loss": loss} for at, loss in eval_losses.items()]
        (path / TRAINER_STATE).write_text(json.dumps({"global_step": step, "log_history": history}))
        flush_to_disk(job.attempt.events)  # a resume from here will not log these steps again
        mark_complete(Checkpoint(path, step, eval_losses.get(step)))
        job.log.write("checkpoint", step=step)
        prune(job.folder, job.recipe.train.save_total_limit)
    job.group.barrier()


def resume(job: Job, strategy: Strategy) -> tuple[int, dict[int, float]]:
    """Loads the latest whole checkpoint, if there is one. Returns its step, and the eval losses by step."""
    if job.group.rank == 0:
        prune(job.folder, keep=None)
    job.group.barrier()
    if not (whole := whole_checkpoints(job.folder)):
        return 0, {}
    latest = whole[-1]
    groups = strategy.optimizer.param_groups
    settings = [{key: group[key] for key in group.keys() & _SETTINGS} for group in groups]
    strategy.restore(latest.path)
    for group, own in zip(strategy.optimizer.param_groups, settings, strict=False):
        group.update(own)  # a fork may have changed them, and the checkpoint has its parent's
    if (rng_file := _rng_file(job, latest.path)).exists():  # not if the run now has more ranks
        with safe_globals():  # it may also hold NumPy's state
            job.device.set_rng_state(torch.load(rng_file, weights_only=True))
    if latest.step > job.plan.forked_at and not job.goes_on:
        job.log.note(f"Resumed from the checkpoint of step {latest.step}.")
    history = read_json(latest.path / TRAINER_STATE)["log_history"]
    return latest.step, {
        row["step"]: row["eval_loss"] for row in history if "eval_loss" in row and row["step"]
    }
