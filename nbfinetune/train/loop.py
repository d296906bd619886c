"""One rank's work, from loading the model to the run's output."""

import os
from contextlib import nullcontext
from datetime import timedelta
from importlib import import_module

import torch

from nbfinetune.compat import accept_numbered_cpu
from nbfinetune.errors import RunError
from nbfinetune.model.output import write_output
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.checkpoints import best_of, checkpoint_path, prune, whole_checkpoints
from nbfinetune.runs.files import flush_to_disk
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.pulse import Patience
from nbfinetune.train.group import Group, limit_gpu_memory
from nbfinetune.train.job import Job


def train(folder: RunFolder, attempt: Attempt) -> None:
    # The supervisor's timeout comes first, since it can say which rank is at fault.
    timeout = timedelta(seconds=Patience.of(folder.recipe()).timeout + 60)
    job = Job.open(folder, attempt, Group.join(Plan.of(folder).device, timeout))
    try:
        _train(job)
    except Exception as error:
        if advice := _advice(error, job):
            raise RunError(f"Rank {job.group.rank} {advice}") from error
        raise


def _train(job: Job) -> None:
    folder, recipe, plan = job.folder, job.recipe, job.plan
    job.log.phase("loading")
    if plan.device == "cuda":
        # cuDNN plans its attention anew for each length of batch, which halves the speed.
        torch.backends.cuda.enable_cudnn_sdp(False)
        limit_gpu_memory(job.group.device, recipe.compute.max_memory)
    os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(folder.tensorboard))
    if job.group.rank == 0:
        prune(folder, keep=None)
    job.group.barrier()
    resumed = whole_checkpoints(folder)[-1:]

    builder = f"objectives.{plan.task}" if plan.task in ("classify", "prefer") else f"engines.{plan.engine}"
    if sharded := plan.strategy != "ddp":
        builder = "strategies.trainer"
    builder += ".engine" * builder.endswith("fast")
    trainer = import_module(f"nbfinetune.train.{builder}").build_trainer(job)
    # Only now: these import Transformers, and Unsloth must be imported before it.
    from transformers import PrinterCallback

    from nbfinetune.train.checkpoint_policy import Flow
    from nbfinetune.train.report import Report

    if trainer.args.world_size != job.group.size:
        raise RunError(f"The trainer sees {trainer.args.world_size} rank(s), not {job.group.size}.")
    trainer.job, flow = job, Flow(job)
    trainer.args.eval_on_start = bool(plan.eval_steps and recipe.train.eval_on_start and not resumed)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Report(job))
    trainer.add_callback(flow)
    if recipe.samples:
        trainer.add_callback(import_module("nbfinetune.train.samples").Samples(job, trainer.model, flow))
    if resumed:
        accept_numbered_cpu()
        job.log.note(f"Resumed from the checkpoint of step {resumed[0].step}.")
    trainer.train(resume_from_checkpoint=str(resumed[0].path) if resumed else None)

    job.log.phase("saving")
    if not sharded:
        _check_ranks_agree(job, trainer.model)
    # Rank 0 chooses for all: on NFS the others may not see the newest checkpoint's marker yet.
    step = int(job.group.sum(_output_step(job) if job.group.rank == 0 else 0)[0])
    with (trainer.gathered if sharded else nullcontext)(checkpoint_path(folder, step)) as model_files:
        if job.group.rank == 0:
            write_output(folder, plan, model_files)
            flush_to_disk(folder.output)
    job.log.write("end", state="stopped" if flow.stopped else "finished")
    job.group.barrier()
    if "wandb" in recipe.train.report_to:
        import_module("wandb").finish()


def _output_step(job: Job) -> int:
    checkpoints = whole_checkpoints(job.folder)
    best = best_of(checkpoints) if job.recipe.train.load_best_model_at_end else None
    if best:
        job.log.note(f"The output is the checkpoint of step {best.step}: eval loss {best.eval_loss:.4f}.")
    return (best or checkpoints[-1]).step


def _check_ranks_agree(job: Job, model: torch.nn.Module) -> None:
    """Ranks whose gradients were not shared train on, each by itself, with losses that look right."""
    if job.group.size == 1:
        return
    trained = [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
    checksum = float(sum(tensor.view(torch.int32).sum(dtype=torch.int64) for tensor in trained) % 2**40)
    if job.group.sum(checksum)[0] != checksum * job.group.size:
        raise RunError("The ranks ended with different weights, so they did not train one model together.")
    job.log.note(f"All {job.group.size} ranks ended with the same weights.")


def _advice(error: Exception, job: Job) -> str | None:
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        recipe, fixes = job.recipe, ["lower train.max_length"]
        if job.plan.engine != "fast":
            fixes.insert(0, "lower train.per_device_train_batch_size and raise gradient_accumulation_steps")
            fixes += [] if job.plan.gradient_checkpointing else ["set `gradient_checkpointing: true`"]
        fixes += ["raise compute.max_memory"] if recipe.compute.max_memory else []
        if job.plan.strategy != "ddp":
            fixes.append("use more GPUs")
            fixes += [] if recipe.compute.offload else ["use `strategy: zero3` with `offload: true`"]
        elif not recipe.load_in_4bit:
            fixes.append("set `load_in_4bit: true`" if recipe.lora else "use LoRA")
            fixes += ["set `strategy: fsdp`"] if job.group.size > 1 else []
        where = "GPU" if isinstance(error, torch.OutOfMemoryError) else "host"
        return f"ran out of {where} memory. To fit: {'; or '.join(fixes)}; or choose a smaller model."
    return None
