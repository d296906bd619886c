"""The recipe's `train:` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from nbfinetune.recipe.section import Count, Integer, Number, Section

Scheduler = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]
Optimizer = Literal[
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "adafactor",
    "lion_8bit",
    "lion_32bit",
    "sgd",
]
Interval = Literal["steps", "epoch", "no"]
_Fraction = Annotated[Number, Field(gt=0, lt=1)]
USUAL_LENGTH = 2048
"""Tokens in a pack, or in a row of a long text, when `max_length` is left out."""

_DATA = "nbfinetune tokenises the data and makes the loss mask; use the `data:` section"
_BATCHES = "nbfinetune forms the batches, so that they are the same on any number of ranks"
_DEVICES = "devices are chosen in the `compute:` section"
_HUB = "a run never uploads anything, and a recipe holds no secret; log in with `hf auth login` or HF_TOKEN"
REFUSED = {
    "output_dir": "a run's files go under NBFINETUNE_HOME; name the run with --name",
    "run_name": "name the run with --name",
    "resume_from_checkpoint": "use run.resume() or `nbfinetune resume NAME`",
    "save_only_model": "a run could not be resumed from such a checkpoint",
    "ignore_data_skip": "a resumed run would see some rows twice",
    "logging_nan_inf_filter": "it would hide a loss that has turned NaN",
    "logging_strategy": "the live view needs metrics by step; use logging_steps",
    "average_tokens_across_devices": "the loss is always the mean over all ranks' tokens",
    "activation_checkpointing": "use gradient_checkpointing",
    "trust_remote_code": "put trust_remote_code at the top of the recipe",
    "model_init_kwargs": "use revision, load_in_4bit and trust_remote_code at the top of the recipe",
    "chat_template_path": "put chat_template at the top of the recipe",
    "metric_for_best_model": "the best checkpoint is the one with the lowest eval loss",
    "greater_is_better": "the best checkpoint is the one with the lowest eval loss",
    "sync_ref_model": "a resumed run would have another reference model",
    **dict.fromkeys(["precompute_ref_log_probs", "precompute_ref_batch_size"], _BATCHES),
    **dict.fromkeys(["hub_token", "push_to_hub", "hub_model_id", "hub_strategy", "hub_always_push"], _HUB),
    **dict.fromkeys(["use_cpu", "local_rank", "ddp_backend", "parallelism_config"], _DEVICES),
    **dict.fromkeys(["fsdp", "fsdp_config", "deepspeed", "accelerator_config"], _DEVICES),
    **dict.fromkeys(["assistant_only_loss", "completion_only_loss", "dataset_text_field"], _DATA),
    **dict.fromkeys(["dataset_kwargs", "dataset_num_proc", "eos_token", "truncation_mode"], _DATA),
    **dict.fromkeys(["auto_find_batch_size", "dataloader_drop_last", "shuffle_dataset"], _BATCHES),
    **dict.fromkeys(["packing_strategy", "eval_packing", "padding_free"], _BATCHES),
}


class Train(Section):
    """How to train. A key that is not listed here is the objective's, such as `beta`, or goes to TRL."""

    model_config = ConfigDict(extra="allow")

    max_steps: Count | None = None
    """The number of optimizer steps. It overrides num_train_epochs."""
    num_train_epochs: Annotated[Number, Field(gt=0)] = 1.0
    """The number of passes over the data. It can be a fraction."""
    per_device_train_batch_size: Count = 4
    """Rows per rank in one batch. For GRPO it counts completions, and by default a step has 8 prompts."""
    gradient_accumulation_steps: Count = 1
    """Batches per optimizer step. A step has batch size x accumulation x ranks rows."""
    max_length: Annotated[Integer, Field(ge=2)] | None = None
    """Truncate rows to this many tokens. Plain text is split into rows instead. Default: no truncation."""
    packing: bool = False
    """Count a batch in packed sequences of max_length tokens (default: 2,048, or the longest row)."""
    learning_rate: Annotated[Number, Field(ge=0)] | None = None
    """The peak rate. Default: 2e-4 with LoRA, 2e-5 without; for preferences, KTO and GRPO, 1e-5 and 1e-6."""
    lr_scheduler_type: Scheduler = "linear"
    """How the learning rate changes after the warm-up."""
    warmup_steps: Annotated[Integer, Field(ge=0)] = 0
    """The number of steps over which the learning rate rises from zero."""
    warmup_ratio: Annotated[Number, Field(ge=0, le=1)] = 0.0
    """The warm-up as a fraction of all steps."""
    optim: Optimizer = "adamw_torch_fused"
    """The optimizer."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    bf16: bool | None = None
    """Compute in bfloat16. Default: on if the GPU supports it."""
    fp16: bool | None = None
    """Compute in float16. Default: on if the GPU does not support bf16."""
    fp8: bool = False
    """Multiply by the frozen weights in 8 bits, on an H100, an RTX 40 or newer. Quicker, and less exact."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. By default the engine decides. Unsharded, `fast` always does."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 42
    """Seeds the adapter, dropout, the eval split and the order of rows."""
    data_seed: Annotated[Integer, Field(ge=0, lt=2**32)] | None = None
    """A separate seed for the order of rows."""
    train_sampling_strategy: Literal["random", "sequential"] = "random"
    """Shuffle the rows in each epoch, or keep the file's order."""
    logging_steps: Count = 1
    """Log the loss every this many steps."""
    eval_strategy: Interval = "steps"
    """When to measure the eval loss, if there is eval data."""
    eval_steps: Count | _Fraction | None = None
    """Steps between evaluations, or a fraction of all steps. Default: four evaluations per run."""
    eval_on_start: bool = True
    """Measure the eval loss before the first step too."""
    per_device_eval_batch_size: Count | None = None
    """Rows per rank in one eval batch. Default: the same as in training."""
    save_strategy: Interval = "steps"
    """When to save checkpoints. One is always saved on a stop and after the last step."""
    save_steps: Count | _Fraction | None = None
    """Steps between checkpoints, or a fraction of all steps. There is also one about every 9 minutes."""
    save_total_limit: Count | None = 2
    """How many recent checkpoints to keep, in addition to the best one. null keeps all."""
    load_best_model_at_end: bool = False
    """Make the checkpoint with the lowest eval loss, or highest eval reward, the run's output."""
    early_stopping_patience: Count | None = None
    """End the run after this many evaluations without an improvement in eval loss or reward."""
    loss_watchdog_threshold: Annotated[Number, Field(gt=0)] | None = None
    """Fail the run if the loss stays above this."""
    loss_watchdog_patience: Count = 3
    """For how many logged steps in a row the loss must be above that threshold."""
    report_to: list[Literal["tensorboard", "wandb"]] = []
    """Where to send metrics in addition to MLflow."""

    @field_validator("max_steps", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: Any) -> Any:
        return None if value == -1 else value

    @field_validator("eval_strategy", "save_strategy", mode="before")
    @classmethod
    def _false_is_no(cls, value: Any) -> Any:
        # YAML 1.1 tools, PyYAML among them, turn `no` into false before we see it.
        return "no" if value is False else value

    @field_validator("report_to", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        names = value if isinstance(value, list) else [value]
        return [name for name in names if name not in (None, "none", "mlflow")]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.passed_through:
            if key in REFUSED:
                raise ValueError(f"`{key}` cannot be set: {REFUSED[key]}. Remove it")
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        if self.bf16 and self.fp16:
            raise ValueError("turn on bf16 or fp16, not both")
        return self

    @property
    def passed_through(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
