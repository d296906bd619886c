"""What reading LLaMA-Factory's recipes and Axolotl's have in common."""

from collections.abc import Mapping
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe.deepspeed import read_json_file, zero_stage

ONE_GPU = "One GPU trains, not every visible one, unless compute.gpus or --gpus says more."


def with_own_keys(ours: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys, to be set in order. Those that the user wrote in our spelling come last, and so win."""
    for key, value in own.items():
        inside = key in ("lora", "train", "compute") and isinstance(value, Mapping)
        for name, item in ({f"{key}.{k}": v for k, v in value.items()} if inside else {key: value}).items():
            ours.pop(name, None)
            ours[name] = item
    return ours


def deepspeed_keys(config: Any) -> dict[str, Any]:
    try:
        config = read_json_file(config) if isinstance(config, str) else config
    except ValueError as error:
        raise InputError(f"deepspeed: {error}. Give the path of a DeepSpeed JSON file.") from None
    # Stage 0 is DDP. With an optimizer or a scheduler of its own it is more, and is refused as such.
    plain = isinstance(config, dict) and not (zero_stage(config) or {"optimizer", "scheduler"} & {*config})
    return {"compute.strategy": "ddp"} if plain else {"compute.deepspeed": config}
