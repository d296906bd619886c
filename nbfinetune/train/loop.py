"""The training loop: one rank's work, from loading the model to the run's output."""

from nbfinetune.model.output import write_output
from nbfinetune.progress import Progress
from nbfinetune.runs.checkpoints import best_of, checkpoint_path, whole_checkpoints
from nbfinetune.runs.files import flush_to_disk
from nbfinetune.train import checkpoints
from nbfinetune.train.checkpoint_policy import CheckpointPolicy
from nbfinetune.train.job import Job
from nbfinetune.train.parts import Parts
from nbfinetune.train.report import Report
from nbfinetune.train.samples import Samples


def train(job: Job) -> None:
    parts = Parts.build(job)
    step, eval_losses = checkpoints.resume(job, parts.strategy)
    policy = CheckpointPolicy(job, eval_losses)
    report, samples = Report(job, parts.arguments, parts.model, step), Samples(job, parts.engine)

    if step == 0 and job.plan.eval_steps and job.recipe.train.eval_on_start:
        with report.pause("evaluating"):
            report.evaluation(parts.evaluate())
    while step < job.plan.max_steps and not policy.ends:
        if samples.are_due(step):
            with report.pause("sampling"):
                samples.answer(step)
        learning_rate = parts.learning_rates(step)
        metrics = parts.accumulate([job.train_rows[index] for index in job.schedule.rows(step)])
        metrics["grad_norm"] = parts.strategy.update(learning_rate)
        step += 1
        Progress.steps += 1

        policy.after_step(step)
        # A checkpoint is only made of a step whose loss has been looked at.
        report.step(step, metrics, learning_rate, now=policy.evaluates or policy.saves)
        if policy.evaluates:
            with report.pause("evaluating"):
                report.evaluation(scores := parts.evaluate())
            policy.after_evaluation(step, scores["eval_loss"])
        if policy.saves:
            with report.pause("stopping" if policy.stopped else "saving"):
                checkpoints.save(job, parts.strategy, step, policy.eval_losses)
            policy.after_saving()
    if samples.are_on and not policy.stopped:
        job.log.phase("sampling")
        samples.answer(step)

    job.log.phase("saving")
    with parts.strategy.whole_model(checkpoint_path(job.folder, _output_step(job))) as files:
        if job.group.rank == 0:
            write_output(job.folder, job.plan, files)
            flush_to_disk(job.folder.output)
    report.end("stopped" if policy.stopped else "finished")


def _output_step(job: Job) -> int:
    """Rank 0 chooses for all: on NFS the others may not see the newest checkpoint's marker yet."""
    step = 0
    if job.group.rank == 0:
        kept = whole_checkpoints(job.folder)
        best = best_of(kept) if job.recipe.train.load_best_model_at_end else None
        if best:
            job.log.note(f"The output is the checkpoint of step {best.step}: eval loss {best.eval_loss:.4f}.")
        step = (best or kept[-1]).step
    return int(job.group.sum(step)[0])
