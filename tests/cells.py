"""Cells that define a function with a TRL trainer in it, for a real kernel."""

TRAINER = """
import dataclasses

@dataclasses.dataclass
class Summary:
    rank: int
    loss: float
    checksum: float
    node: str | None

def checksum(model):
    return sum(float(weight.detach().abs().sum()) for weight in model.parameters())

@nbfinetune.distributed(**compute)
def train(steps):
    import os
    from datasets import load_dataset
    from transformers.trainer_utils import get_last_checkpoint
    from trl import SFTConfig, SFTTrainer

    folder = nbfinetune.output_dir()
    settings = SFTConfig(
        folder, max_steps=steps, learning_rate=rate, logging_steps=1, per_device_train_batch_size=2,
        bf16=False, disable_tqdm=True,
    )
    trainer = SFTTrainer(model, settings, train_dataset=load_dataset("json", data_files=chats, split="train"))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    print("trained on", nbfinetune.world_size(), "ranks")
    loss = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]
    return Summary(nbfinetune.rank(), loss, checksum(trainer.model), os.environ.get("SLURMD_NODENAME"))
"""


def define_trainer(kernel, model, chats, **compute):
    kernel.printed("import sys, nbfinetune\n%load_ext nbfinetune")
    kernel.printed(f"model, chats, rate, compute = {str(model)!r}, {str(chats)!r}, 1e-3, {compute!r}")
    kernel.printed(TRAINER)


def check_trains(kernel, steps):
    """Both ranks come back with one model, as the notebook's own class, and the cell has drawn the chart."""
    outputs = kernel.run(f"results = train.distributed({steps})")
    assert kernel.reply["status"] == "ok", kernel.reply["traceback"]
    assert "trained on 2 ranks" in "".join(output.get("text", "") for output in outputs)
    bundles = [output["data"] for output in outputs if "data" in output]
    assert f"{steps}/{steps}" in bundles[-1]["text/plain"].replace(" of ", "/")
    assert any(kind.startswith("image/") or kind == "text/html" for kind in bundles[-1])
    kernel.printed(
        "assert [(type(result), result.rank) for result in results] == [(Summary, 0), (Summary, 1)]\n"
        "assert results[0].checksum == results[1].checksum\n"
        f"assert list(train.run.metrics.step) == list(range(1, {steps} + 1))\n"
        "assert train.run.metrics.loss.iloc[-1] == results[0].loss\n"
        "assert 'torch' not in sys.modules"
    )
