"""The `trl` engine: TRL's SFTTrainer as it is. It takes any causal model, on any device."""

from typing import Any

from datasets import Dataset
from peft.tuners.lora import LoraLayer
from transformers import AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from nbfinetune.compat import expose_head_bias, trl_loss_runs_on
from nbfinetune.model.loading import has_experts, load_trainable, trainables_in_fp32
from nbfinetune.train.arguments import sft_settings, trainer_settings
from nbfinetune.train.job import Job
from nbfinetune.train.steps import MicroBatches


class TrlTrainer(MicroBatches, SFTTrainer):
    def mean_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        if trl_loss_runs_on(self.job.plan.device):
            return super().mean_loss(model, inputs, return_outputs)
        return Trainer.compute_loss(self, model, inputs, return_outputs)


class WholeLogitsTrainer(MicroBatches, Trainer):
    """For an adapter on the head, which TRL's loss would skip."""


def build_trainer(job: Job) -> Any:
    model = load_trainable(job.folder, job.recipe, job.plan, job.group.device)
    inputs = trainer_inputs(job, model)
    if not isinstance(model.get_output_embeddings(), LoraLayer):
        return sft_trainer(job, inputs)
    settings = {"ddp_find_unused_parameters": has_experts(model)}
    arguments = TrainingArguments(**settings | trainer_settings(job.folder, job.recipe, job.plan))
    padding = DataCollatorForLanguageModeling(inputs["processing_class"].pad_token_id)
    return WholeLogitsTrainer(args=arguments, data_collator=padding, **inputs)


def sft_trainer(job: Job, inputs: dict[str, Any]) -> Any:
    model, settings = inputs["model"], sft_settings(job.folder, job.recipe, job.plan)
    # Looking for unused parameters costs a walk of the graph in each pass, and only experts can be unused.
    settings.setdefault("ddp_find_unused_parameters", has_experts(model))
    trainer = TrlTrainer(args=SFTConfig(**settings), **inputs)
    trainables_in_fp32(model)  # TRL rounds a quantised model's adapter to bf16
    return trainer


def trainer_inputs(job: Job, model: Any) -> dict[str, Any]:
    expose_head_bias(model)
    return {
        "model": model,
        "train_dataset": Dataset.from_file(str(job.folder.data / "train.arrow")),
        "processing_class": AutoTokenizer.from_pretrained(
            job.folder.tokenizer, trust_remote_code=job.recipe.trust_remote_code
        ),
    }
