"""The training loop: one rank's work, from loading the model to the run's output."""

import shutil
from importlib import import_module

from nbfinetune.model.output import write_output
from nbfinetune.progress import Progress
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.checkpoints import best_of, checkpoint_path, whole_checkpoints
from nbfinetune.runs.events import eval_cost
from nbfinetune.runs.files import flush_to_disk
from nbfinetune.runs.sweeps import WAITING
from nbfinetune.train import checkpoints
from nbfinetune.train.checkpoint_policy import CheckpointPolicy
from nbfinetune.train.job import Job
from nbfinetune.train.parts import Parts
from nbfinetune.train.report import Report
from nbfinetune.train.samples import Samples
from nbfinetune.train.source import Halt, Source


def train(job: Job) -> str | None:
    """Returns `finished` or `stopped`, or None if only its turn is over."""
    parts = Parts.build(job)
    on_policy = TASKS[job.plan.task].on_policy
    source = import_module("nbfinetune.train.on_policy").OnPolicy(parts) if on_policy else Source(parts)
    step, eval_losses = checkpoints.resume(job, parts.strategy)
    is_new = step == job.plan.forked_at and not job.goes_on
    policy = CheckpointPolicy(job, eval_losses)
    report, samples = Report(job, parts.arguments, parts.model, step), Samples(job, parts.engine)
    saved, halt = step, None

    try:
        if is_new and job.plan.eval_steps and job.recipe.train.eval_on_start:
            with report.pause("evaluating"):
                report.evaluation(source.evaluate(step))
        while step < job.plan.max_steps and not policy.ends:
            if samples.are_due(step):
                with report.pause("sampling"):
                    samples.answer(step)
            learning_rate = parts.learning_rates(step)
            metrics = source.measured(parts.accumulate(source.examples(step)))
            metrics["grad_norm"] = parts.strategy.update(learning_rate)
            step += 1
            Progress.steps += 1

            policy.after_step(step)
            # A checkpoint is only made of a step whose loss has been looked at.
            weights = map(parts.objective.terms, parts.objective.examples)
            report.step(step, metrics, weights, learning_rate, now=policy.evaluates or policy.saves)
            if policy.evaluates:
                with report.pause("evaluating"):
                    report.evaluation(scores := source.evaluate(step))
                policy.after_evaluation(step, eval_cost(scores))
            if policy.saves:
                with report.pause("stopping" if policy.stopped else "saving"):
                    checkpoints.save(job, parts.strategy, saved := step, policy.eval_losses)
                policy.after_saving()
            source.after_step(step)
    except Halt as raised:
        halt = raised
        report.flush()
        if step > saved:
            checkpoints.save(job, parts.strategy, step, policy.eval_losses)
    finally:
        source.close()

    pauses = policy.pauses and not halt
    if samples.are_on and not (policy.stopped or pauses or (halt and halt.error)):
        job.log.phase("sampling")
        samples.answer(step)
    if step:
        _write_output(job, parts, quietly=pauses)
    if job.group.rank == 0 and not pauses:
        shutil.rmtree(job.folder.features, ignore_errors=True)
    if halt and halt.error:
        job.group.barrier()  # the first rank to fail ends the others
        kept = f"\n\nStep {step} is saved. To go on from it, start a run with `model: {job.folder.name}`."
        raise halt.error(f"{halt}{kept if step else ''}")
    if halt:
        job.log.note(str(halt), "warning")
    if pauses:
        job.log.phase(WAITING)
        return None
    report.end(state := "stopped" if policy.stopped else "finished")
    return state


def _write_output(job: Job, parts: Parts, quietly: bool) -> None:
    job.log.phase("saving")
    with parts.strategy.whole_model(checkpoint_path(job.folder, _output_step(job, quietly))) as files:
        if job.group.rank == 0:
            write_output(job.folder, job.plan, files)
            flush_to_disk(job.folder.output)


def _output_step(job: Job, quietly: bool) -> int:
    """Rank 0 chooses for all: on NFS the others may not see the newest checkpoint's marker yet."""
    step = 0
    if job.group.rank == 0:
        kept = whole_checkpoints(job.folder)
        best = best_of(kept) if job.recipe.train.load_best_model_at_end else None
        if best and not quietly:
            score = (
                "the best eval score" if TASKS[job.plan.task].on_policy else f"eval loss {best.eval_loss:.4f}"
            )
            job.log.note(f"The output is the checkpoint of step {best.step}: {score}.")
        step = (best or kept[-1]).step
    return int(job.group.sum(step)[0])
