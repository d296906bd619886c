"""What the planner reads from a model's config.json."""

from typing import Any

Config = dict[str, Any]

_OUTER = ("quantization_config", "tie_word_embeddings", "vision_config", "audio_config", "auto_map")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
# Published configs leave these to the defaults of Transformers' class.
_LEFT_OUT = {
    "gemma3_text": {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
    }
}


def language_config(config: Config, adapter: Config | None = None) -> Config:
    """The language model's keys, with those that a model that also sees or hears keeps a level above.

    `adapter_config` is that of the adapter that the run goes on from, if there is one.
    """
    text = config.get("text_config") or config
    outer = {key: config[key] for key in _OUTER if config.get(key) is not None}
    outer |= (
        {"whole_model_type": config["model_type"]} if text is not config and "model_type" in config else {}
    )
    return _LEFT_OUT.get(text.get("model_type", ""), {}) | text | outer | {"adapter_config": adapter}


def for_data(config: Config, data: dict[str, Any] | None) -> Config:
    """With `has_images`, on which the engine depends. `data` is what preparing it found."""
    return config | {"has_images": bool(data and data.get("images"))}


def first_of(config: Config, *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)


def towers(config: Config) -> list[Config]:
    """The configs of the encoders for images and sound."""
    return [config[key] for key in ("vision_config", "audio_config") if config.get(key)]


def expert_count(config: Config) -> int:
    """0 for a dense model."""
    return first_of(config, *_EXPERT_COUNTS) or 0


def is_mxfp4(config: Config) -> bool:
    """No gradient passes through that format, so such weights are unpacked as they are loaded."""
    return (config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def stays_quantised(config: Config) -> bool:
    return bool(config.get("quantization_config")) and not is_mxfp4(config)
