"""What becomes of each of LLaMA-Factory's keys. One that is in no table here is refused, unless it is off."""

from typing import Any

from nbfinetune.recipe.train import Train

RENAMED = {
    "model_name_or_path": "model",
    "model_revision": "revision",
    "cutoff_len": "train.max_length",
    "early_stopping_steps": "train.early_stopping_patience",
    "moe_aux_loss_coef": "train.router_aux_loss_coef",
    **{key: f"train.{key}" for key in Train.model_fields.keys() - {"max_length", "packing"}},
    # Transformers' own, which pass through to the trainer.
    **{
        key: f"train.{key}"
        for key in (
            *("adam_beta1", "adam_beta2", "adam_epsilon", "lr_scheduler_kwargs", "label_smoothing_factor"),
            *("neftune_noise_alpha", "tf32", "full_determinism", "torch_compile", "ddp_timeout"),
            "ddp_find_unused_parameters",
        )
    },
}
TASK_OF_STAGE = {"sft": "chat", "pt": "text", "dpo": "prefer", "kto": "kto"}
# Each counts only for an objective that has the setting, as in LLaMA-Factory.
OBJECTIVE_SETTINGS = {
    "pref_beta": "beta",
    "simpo_gamma": "simpo_gamma",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
}
LORA = {
    "lora_rank": "r",
    "lora_target": "target_modules",
    "additional_target": "modules_to_save",
    **{key: key for key in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
}
# Where a key that is left out means something else to us.
DEFAULTS: dict[str, Any] = {
    "stage": "sft",
    "finetuning_type": "lora",
    "lora_rank": 8,
    "dataset_dir": "data",
    "learning_rate": 5e-5,
    "num_train_epochs": 3.0,
    "per_device_train_batch_size": 8,
    "pref_beta": 0.1,
}
# Keys that we honour with these values only.
ONLY: dict[str, tuple[Any, ...]] = {
    "stage": tuple(TASK_OF_STAGE),
    "finetuning_type": ("lora", "full"),
    "do_train": (True,),
    "quantization_bit": (4,),
    "quantization_method": ("bnb", "bitsandbytes"),
    "quantization_type": ("nf4",),
    "double_quantization": (True,),
    "mix_strategy": ("concat", "interleave_over"),
    "ignore_pad_token_for_loss": (True,),
    "use_fast_tokenizer": (True,),
    "average_tokens_across_devices": (True,),
    "metric_for_best_model": ("loss", "eval_loss"),
    "logging_strategy": ("steps",),
    "freeze_language_model": (False,),
    "pref_loss": ("sigmoid", "hinge", "ipo", "simpo", "orpo"),
}
# About speed, caches, display or where files go: the trained weights do not depend on them.
NO_EFFECT = {
    *("output_dir", "overwrite_output_dir", "run_name", "logging_dir", "save_only_model", "plot_loss"),
    *("overwrite_cache", "cache_dir", "preprocessing_num_workers", "preprocessing_batch_size"),
    *("dataloader_num_workers", "dataloader_pin_memory", "data_shared_file_system", "low_cpu_mem_usage"),
    *("flash_attn", "enable_liger_kernel", "use_unsloth", "use_unsloth_gc", "use_reentrant_gc"),
    *("do_eval", "eval_on_each_dataset", "print_param_status", "disable_tqdm", "log_level"),
    *("video_max_pixels", "video_min_pixels", "video_fps", "video_maxlen"),  # video data is refused
    *("include_num_input_tokens_seen", "include_effective_tokens_per_second"),
}
FIXES = {
    "adapter_name_or_path": "Give the adapter's folder as model_name_or_path, to go on training it.",
    "resume_from_checkpoint": "Resume a run with `nbfinetune resume NAME`.",
    "pure_bf16": "Use `bf16: true`, which keeps the trained weights in fp32.",
    "hf_hub_token": "A recipe holds no secret: log in with `hf auth login`, or set HF_TOKEN.",
    "default_system": "Put the system prompt in a column of the data.",
}
# Layouts of LLaMA-Factory's own. Its other templates are each a model family's, and the model brings that.
OWN_LAYOUTS = ("default", "alpaca", "empty", "fewshot", "vicuna")
