"""Gives the base model embeddings for the recipe's special tokens, if it has no spare ones.

The larger weights are stored in the run, so that training, resuming and every export load an ordinary model.
Only the files that hold embeddings are written anew.
"""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from nbfinetune.errors import InputError
from nbfinetune.model.tensor_files import entries
from nbfinetune.runs.files import link_or_copy, read_json, whole_folder, write_json

_BY_TOKEN = re.compile(r"embed|wte|lm_head|output|decoder|predictions|vocab")
_MULTIPLE = 64  # a GPU multiplies such sizes faster


def write_larger_base(source: Path, target: Path, needed: int) -> None:
    """A new row starts as the mean of the others, which leaves the model's predictions nearly unchanged."""
    if not any(source.glob("*.safetensors")):
        raise InputError(
            "special_tokens: new tokens need a model in safetensors files. Save it again as such."
        )
    config, size = read_json(source / "config.json"), -(-needed // _MULTIPLE) * _MULTIPLE
    before = (config.get("text_config") or {}).get("vocab_size") or config["vocab_size"]
    with whole_folder(target) as draft:
        for path in filter(Path.is_file, source.iterdir()):
            stored = entries(path) if path.suffix == ".safetensors" else {}
            names = [
                name for name in stored if _BY_TOKEN.search(name) and [*stored[name].shape][:1] == [before]
            ]
            if not names:
                link_or_copy(path, draft / path.name)
                continue
            tensors = load_file(path)
            for name in names:
                mean = (old := tensors[name]).mean(0, keepdim=True, dtype=torch.float32).to(old.dtype)
                tensors[name] = torch.cat([old, mean.expand(size - before, *old.shape[1:])])
            save_file(tensors, draft / path.name, {"format": "pt"})
        write_json(draft / "config.json", _resized(config, before, size))


def _resized(config: dict[str, Any], before: int, size: int) -> dict[str, Any]:
    inner = (
        {"text_config": _resized(config["text_config"], before, size)} if config.get("text_config") else {}
    )
    return (
        config
        | inner
        | {key: size for key in config if key.startswith("vocab_size") and config[key] == before}
    )
