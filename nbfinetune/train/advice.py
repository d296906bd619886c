"""What to change when a rank has run out of memory."""

import torch

from nbfinetune.train.job import Job


def memory_advice(error: Exception, job: Job) -> str | None:
    """None if the error is of another kind."""
    if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
        return None
    recipe, plan, fixes = job.recipe, job.plan, ["lower train.max_length"]
    if plan.engine != "fast":
        fixes.insert(0, "lower train.per_device_train_batch_size and raise gradient_accumulation_steps")
        fixes += [] if plan.gradient_checkpointing else ["set `gradient_checkpointing: true`"]
    elif plan.strategy != "ddp" and not recipe.train.gradient_checkpointing:
        fixes.append("set `gradient_checkpointing: true`")
    fixes += ["raise compute.max_memory"] if recipe.compute.max_memory else []
    if plan.strategy != "ddp":
        fixes.append("use more GPUs")
        fixes += [] if recipe.compute.offload else ["use `strategy: zero3` with `offload: true`"]
    elif not recipe.load_in_4bit:
        fixes.append("set `load_in_4bit: true`" if recipe.lora else "use LoRA")
        fixes += ["set `strategy: fsdp`"] if job.group.size > 1 else []
    where = "GPU" if isinstance(error, torch.OutOfMemoryError) else "host"
    return f"ran out of {where} memory. To fit: {'; or '.join(fixes)}; or choose a smaller model."
