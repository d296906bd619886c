"""Loads a saved adapter onto a model, and renames one that was made for the language model alone."""

import warnings
from pathlib import Path
from typing import Any

from peft import PeftModel, load_peft_weights
from safetensors.torch import save_file

from nbfinetune.errors import InputError
from nbfinetune.model.lora_targets import language_model
from nbfinetune.runs.files import read_json, write_json

_PREFIX = "base_model.model."


def load_adapter(model: Any, folder: Path, **options: Any) -> Any:
    """Through the host's memory: PEFT would read the file onto the first GPU, on every rank."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return PeftModel.from_pretrained(model, folder, torch_device="cpu", **options)
        except UserWarning as missing:
            raise InputError(f"The adapter does not fit its base model. {str(missing)[:300]}") from None


def fit_to_published(folder: Path, model: Any) -> None:
    """Transformers can load Qwen3.5 and its like without their towers, which gives the layers other names.

    This gives an adapter of that model the names of the whole one. It replaces files, and edits none.
    """
    names = {module: name for name, module in model.named_modules()}
    body = language_model(model)
    inner = body.base_model
    moves = {f"model.{child}": f"{names[inner]}.{child}" for child, _ in inner.named_children()}
    moves["lm_head"] = names.get(model.get_output_embeddings(), "lm_head")

    def moved(name: str) -> str:
        old = next((old for old in moves if f"{name}.".startswith(f"{old}.")), None)
        return moves[old] + name.removeprefix(old) if old else name

    weights = load_peft_weights(str(folder), device="cpu")
    renamed = {_PREFIX + moved(name.removeprefix(_PREFIX)): tensor for name, tensor in weights.items()}
    if renamed.keys() == weights.keys():
        return
    config = read_json(folder / "adapter_config.json")
    for key in ("target_modules", "target_parameters", "modules_to_save"):
        if isinstance(config.get(key), list):
            config[key] = [moved(name) for name in config[key]]
    if isinstance(rows := config.get("trainable_token_indices"), dict):
        config["trainable_token_indices"] = {moved(name): tokens for name, tokens in rows.items()}
    copies = {name: tensor.clone() for name, tensor in renamed.items()}
    for path in folder.glob("adapter_model.*"):
        path.unlink()
    save_file(copies, folder / "adapter_model.safetensors", {"format": "pt"})
    write_json(folder / "adapter_config.json", config)
