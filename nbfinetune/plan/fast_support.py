"""What rules the `fast` engine out, by the recipe and the config. prepare/packing_check.py does the rest."""

import re

from nbfinetune.plan.hardware.placement import Placement
from nbfinetune.plan.model_config import Config, expert_count, stays_quantised, towers
from nbfinetune.plan.trainer_keys import transformers_keys
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import library_keys

AMPERE = (8, 0)  # the first GPUs with bf16
ADA = (8, 9)  # the first with fp8
_TURING = (7, 5)  # the T4
FUSED_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
IMAGE_FAMILIES = ("idefics3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "gemma3", "gemma4")
_ROPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "su")
_DROPOUTS = ("attention_dropout", "resid_pdrop", "embd_pdrop")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj")
_ADAPTED = (*_PROJECTIONS, "down_proj", "embed_tokens")
_NORMS = ("norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")
_TRAINED_WHOLE = (*_ADAPTED, *_NORMS, "lm_head", "score", "classifier")
_MAY_HOLD_ROUTER = re.compile(
    r"router|(^|\.)(gate|mlp|moe|block_sparse_moe|mixer|feed_forward|\d+)(\.weight)?$"
)
# Pass-through keys that have no part in the forward and backward pass.
_TRAINER_KEYS = re.compile(
    r"adam_\w+|optim_args|lr_scheduler_kwargs|tf32|full_determinism|torch_empty_cache_steps|use_cache"
    r"|(activation|gradient)_checkpointing_kwargs|(dataloader|ddp|log|logging|do|hub|trackio)_\w+"
    r"|disable_tqdm|project|skip_memory_metrics|remove_unused_columns|prediction_loss_only"
    r"|eval_accumulation_steps|save_on_each_node"
)
# Keys of adapter_config.json that may be set: those that `fast` honours, and those that only describe.
_ADAPTER_KEYS = re.compile(
    r"r|lora_(alpha|dropout|bias)|use_(rslora|dora)|(rank|alpha|layers)_pattern|layers_to_transform|bias"
    r"|(target|exclude)_modules|target_parameters|modules_to_save|init_lora_weights|loftq_config|megatron_core|qalora_group_size"
    r"|peft_(type|version)|task_type|base_model_name_or_path|revision|inference_mode|auto_mapping"
)


def against_fast(recipe: Recipe, placement: Placement, config: Config, task: str) -> str | None:
    return (
        _against_model(recipe, config)
        or _against_devices(placement, config)
        or _against_adapter(recipe, config)
        or _against_settings(recipe, task)
    )


def unusual_key(adapter: Config, also: tuple[str, ...] = ()) -> str | None:
    """The first key of an adapter_config.json that asks for more than `fast` knows, or is one of `also`."""
    asked = (key for key, value in adapter.items() if value)
    return next((key for key in asked if key in also or not _ADAPTER_KEYS.fullmatch(key)), None)


def adapts_head(recipe: Recipe, config: Config) -> bool:
    """The quick losses multiply by the head's weight, and would skip an adapter on it."""
    if not recipe.lora:
        return False
    targets = (config.get("adapter_config") or recipe.lora.model_dump()).get("target_modules") or []
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, "lm_head"))
    return any(name.rpartition(".")[2] == "lm_head" for name in targets)


def fuses(config: Config) -> bool:
    """Whether the hand-written decoder knows the model. Any other runs its own layers."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return (
        config.get("model_type") in FUSED_FAMILIES
        and not towers(config)
        and config.get("hidden_act", "silu") == "silu"
        and not any(config.get(key) for key in _DROPOUTS)
        and (rope.get("rope_type") or rope.get("type") or "default") in _ROPES
    )


def _against_model(recipe: Recipe, config: Config) -> str | None:
    if recipe.trust_remote_code and "auto_map" in config:
        return "the model brings its own code"
    if config.get("has_images") and config.get("whole_model_type") not in IMAGE_FAMILIES:
        return "it does not know how this family takes images"
    if stays_quantised(config):
        return "the model's files are already quantised"
    if config.get("is_causal") is False or "bert" in config.get("model_type", ""):
        return "the model's attention looks both ways"
    if expert_count(config) > 1 and not recipe.lora:
        return "it has no load-balancing loss, which the routers need"
    return None


def _against_devices(placement: Placement, config: Config) -> str | None:
    if any(gpu.amd_card for gpu in placement.candidates):
        return "its kernels are written for NVIDIA GPUs"
    oldest = AMPERE if expert_count(config) > 1 else _TURING  # torch's grouped products need Ampere
    if old := next((gpu for gpu in placement.candidates if gpu.capability < oldest), None):
        return f"its kernels need a newer GPU than the {old.name}"
    return None


def _against_adapter(recipe: Recipe, config: Config) -> str | None:
    continued = config.get("adapter_config")
    if not recipe.lora:
        return None  # an earlier adapter is merged before training starts
    if key := unusual_key(continued or {}):
        return f"it cannot train an adapter that has {key}"
    if adapts_head(recipe, config):
        return "it cannot put an adapter on lm_head"
    adapter = continued or recipe.lora.model_dump()
    targets = adapter.get("target_modules")
    if expert_count(config) > 1:
        names = [targets] if isinstance(targets, str) else targets or []
        names = [*names, *(adapter.get("modules_to_save") or []), *(adapter.get("target_parameters") or [])]
        if isinstance(targets, str) or any(map(_MAY_HOLD_ROUTER.search, names)):
            return "it has no load-balancing loss, which an adapter on the routers needs"
    if not fuses(config):
        return None
    if adapter.get("target_parameters"):
        return "it cannot train an adapter that has target_parameters"
    for name in targets if isinstance(targets, list) else []:  # a pattern can only match the head or these
        if name != "all-linear" and name.rpartition(".")[2] not in _ADAPTED:
            return f"it cannot put an adapter on {name}"
    for name in adapter.get("modules_to_save") or []:
        if name.rpartition(".")[2] not in _TRAINED_WHOLE:
            return f"it cannot train {name} in full"
    return None


def _against_settings(recipe: Recipe, task: str) -> str | None:
    for key, value in library_keys(task, recipe.train).items():
        if key not in transformers_keys() or (value and not _TRAINER_KEYS.fullmatch(key)):
            return f"it cannot honour train.{key}"
    return None
