"""What becomes of each of Axolotl's keys. One that is in no table here is refused, unless it is off."""

import re
from typing import Any, get_args

from nbfinetune.recipe.train import Optimizer, Scheduler

RENAMED = {
    "base_model": "model",
    "revision_of_model": "revision",
    "trust_remote_code": "trust_remote_code",
    "sequence_len": "train.max_length",
    "micro_batch_size": "train.per_device_train_batch_size",
    "eval_batch_size": "train.per_device_eval_batch_size",
    "num_epochs": "train.num_train_epochs",
    "optimizer": "train.optim",
    "lr_scheduler": "train.lr_scheduler_type",
    "sample_packing": "train.packing",
    "router_aux_loss_coef": "train.router_aux_loss_coef",
    **{
        key: f"train.{key}"
        for key in (
            *(
                "max_steps",
                "gradient_accumulation_steps",
                "learning_rate",
                "weight_decay",
                "max_grad_norm",
                "seed",
            ),
            *(
                "warmup_steps",
                "warmup_ratio",
                "gradient_checkpointing",
                "logging_steps",
                "eval_steps",
                "save_steps",
            ),
            *("eval_strategy", "save_strategy", "save_total_limit", "load_best_model_at_end"),
            *("early_stopping_patience", "loss_watchdog_threshold", "loss_watchdog_patience", "ddp_timeout"),
            *("adam_beta1", "adam_beta2", "adam_epsilon", "lr_scheduler_kwargs", "neftune_noise_alpha"),
        )
    },
}
LORA = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_modules_to_save": "modules_to_save",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
}
# The task, and TRL's or our name for the loss.
RL = {
    "dpo": ("prefer", None),
    "ipo": ("prefer", "ipo"),
    "simpo": ("prefer", "simpo"),
}
RL_SETTINGS = {
    "rl_beta": "beta",
    "simpo_gamma": "simpo_gamma",
}
# Where a key that is left out means something else to us.
DEFAULTS: dict[str, Any] = {"sequence_len": 512, "micro_batch_size": 1, "lr_scheduler": "cosine"}
# Keys that we honour with these values only.
ONLY: dict[str, tuple[Any, ...]] = {
    "adapter": ("lora", "qlora"),
    "rl": tuple(RL),
    "optimizer": get_args(Optimizer),
    "lr_scheduler": get_args(Scheduler),
    "gradient_checkpointing": (True, False),
    "excess_length_strategy": ("truncate",),
    "shuffle_merged_datasets": (True,),
}
# About speed, caches, display or where files go: the trained weights do not depend on them.
NO_EFFECT = re.compile(
    r"output_dir|dataset_(prepared_path|num_proc|processes)|dataloader_\w+|(tokenizer|processor)_type|strict"
    r"|attn_implementation|(flash|sdp|xformers|eager|flex)_attention|flash_attn_\w+|liger_\w+|cut_cross_entropy"
    r"|lora_(mlp|qkv|o)_kernel|gradient_checkpointing_kwargs|pad_to_sequence_len|eval_sample_packing"
    r"|sample_packing_(group_size|bin_size)|save_(safetensors|first_step|only_model)|debug|local_rank"
    r"|eval_(table_size|max_new_tokens)|ddp_find_unused_parameters|remove_unused_columns|use_mlflow|mlflow_\w+"
    r"|wandb_(watch|log_model|name|run_id)|is_\w+_derived_model"
)
FAST_KERNELS = re.compile(r"axolotl\.integrations\.(liger|cut_cross_entropy)\.\w+")
FIXES = {
    "load_in_8bit": "Remove it to keep the weights in 16 bits, or use `adapter: qlora` for 4 bits.",
    "lora_model_dir": "Give the adapter's folder as base_model, to go on training it.",
    "resume_from_checkpoint": "Resume a run with `nbfinetune resume NAME`.",
    "auto_resume_from_checkpoints": "Resume a run with `nbfinetune resume NAME`.",
    "hub_model_id": "A run uploads nothing. Afterwards, use `nbfinetune push NAME REPO`.",
    "model_config": "Remove it. The experts' load-balancing loss is added whenever a router is trained.",
    "batch_size": "Give gradient_accumulation_steps instead.",
    "chat_template_jinja": "Save the template as a .jinja file, and give its path as chat_template.",
    "default_system_message": "Put the system prompt in the data.",
}
# Of `fsdp_config`, with or without `fsdp_` before them. FSDP2 wraps each layer and saves shards by itself.
FSDP_NO_EFFECT = re.compile(
    r"limit_all_gathers|sync_module_states|use_orig_params|cpu_ram_efficient_loading|auto_wrap_policy|version"
    r"|transformer_layer_cls_to_wrap|(final_)?state_dict_type|(forward|backward)_prefetch|reshard_after_forward"
    r"|sharding_strategy|activation_checkpointing"
)
