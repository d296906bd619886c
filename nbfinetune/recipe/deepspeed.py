"""The user's own DeepSpeed JSON, under `compute.deepspeed`. The recipe keeps a copy of its keys."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, JsonValue

_ONLY_DATA_PARALLEL = "ranks share the work by rows only"
_REFUSED = {
    "scheduler": "use train.lr_scheduler_type and train.warmup_steps",
    "comet": "use train.report_to; a recipe holds no API key",
    "amp": "use train.bf16 or train.fp16",
    **dict.fromkeys(["tensor_parallel", "sequence_parallel_size", "pipeline"], _ONLY_DATA_PARALLEL),
}


def read_json_file(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path} (looking from {Path.cwd()}): {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def zero_stage(config: Any) -> Any:
    section = config.get("zero_optimization") if isinstance(config, dict) else None
    return section.get("stage", 0) if isinstance(section, dict) else 0


def _checked(value: Any) -> Any:
    """The settings, given as they are or as a file's path. Refuses those that the run could not honour."""
    if value is None:
        return None
    config = read_json_file(value) if isinstance(value, str | os.PathLike) else value
    if not isinstance(config, dict):
        raise ValueError("must be the path of a DeepSpeed JSON file, or its keys")
    if zero_stage(config) not in (2, 3):
        raise ValueError("zero_optimization.stage must be 2 or 3. For no sharding, use `strategy: ddp`")
    for key, fix in _REFUSED.items():
        if key in config:
            raise ValueError(f"`{key}` cannot be set: {fix}. Remove it from the JSON")
    if "optimizer" in config and not _follows_the_recipe(config["optimizer"]):
        raise ValueError(
            '`optimizer` can only be AdamW with every parameter "auto". '
            "Remove it from the JSON, and set learning_rate, weight_decay and the like under `train:`"
        )
    return config


def _follows_the_recipe(optimizer: Any) -> bool:
    if not isinstance(optimizer, dict) or str(optimizer.get("type")).lower() != "adamw":
        return False
    values = optimizer.get("params", {})
    return isinstance(values, dict) and all(value == "auto" for value in values.values())


DeepSpeedJson = Annotated[dict[str, JsonValue] | None, BeforeValidator(_checked)]
