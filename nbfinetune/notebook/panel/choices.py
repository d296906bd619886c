"""What the panel offers to choose from: models, and the data that is at hand."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from nbfinetune.api.estimate import count_text
from nbfinetune.errors import InputError
from nbfinetune.plan.hardware.placement import visible_gpus
from nbfinetune.plan.memory.usage import GIB

# Instruct models, smallest first: their parameters, their licence, and whether their terms must be accepted.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("135M", "apache-2.0", False),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("256M", "apache-2.0", False),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("362M", "apache-2.0", False),
    "Qwen/Qwen3-0.6B": ("0.6B", "apache-2.0", False),
    "Qwen/Qwen3.5-0.8B": ("0.8B", "apache-2.0", False),
    "google/gemma-3-1b-it": ("1.0B", "gemma", True),
    "LiquidAI/LFM2.5-1.2B-Instruct": ("1.2B", "lfm1.0", False),
    "meta-llama/Llama-3.2-1B-Instruct": ("1.2B", "llama3.2", True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("1.5B", "apache-2.0", False),
    "meta-llama/Llama-3.2-3B-Instruct": ("3.2B", "llama3.2", True),
    "microsoft/Phi-4-mini-instruct": ("3.8B", "mit", False),
    "Qwen/Qwen3-4B-Instruct-2507": ("4.0B", "apache-2.0", False),
    "google/gemma-3-4b-it": ("4.3B", "gemma", True),
    "Qwen/Qwen3.5-4B": ("4.5B", "apache-2.0", False),
    "google/gemma-4-E4B-it": ("8.0B", "apache-2.0", False),
    "meta-llama/Llama-3.1-8B-Instruct": ("8.0B", "llama3.1", True),
    "Qwen/Qwen3-8B": ("8.2B", "apache-2.0", False),
    "openai/gpt-oss-20b": ("21B", "apache-2.0", False),
    "Qwen/Qwen3-30B-A3B": ("31B", "apache-2.0", False),
}
# Each with the GPU memory in GiB from which it is the default: over twice its 16-bit weights, to leave
# room for activations.
_UNGATED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 2,
    "Qwen/Qwen2.5-1.5B-Instruct": 7,
    "Qwen/Qwen3-4B-Instruct-2507": 18,
}
_FOUND_AT_MOST, _SEARCHED = 20, 200
_WRITES_TEXT = "text-generation", "image-text-to-text", "any-to-any"  # the hub filters by only one at a time

DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".jsonl.gz", ".csv.gz")
_MAX_ENTRIES = 2000  # looked at in one folder, as a notebook may sit in a huge one


def default_model() -> str:
    """An ungated instruct model that suits the emptiest GPU; with no GPU, one small enough for a CPU."""
    free = max((gpu.free_bytes for gpu in visible_gpus()), default=0) / GIB
    return [model for model, needed in _UNGATED.items() if needed <= free][-1]


def search_models(words: str) -> dict[str, tuple[str, str, bool]]:
    """On the hub, the most downloaded first. As MODELS."""
    from huggingface_hub import HfApi

    fields: Any = ["gated", "safetensors", "tags", "pipeline_tag"]
    try:
        every = HfApi().list_models(search=words, sort="downloads", limit=_SEARCHED, expand=fields)
        found = [model for model in every if model.pipeline_tag in _WRITES_TEXT][:_FOUND_AT_MOST]
    except Exception as error:  # the client raises its transport's own, too
        raise InputError(
            f"The hub cannot be searched from here ({type(error).__name__}). Type a model's id or folder."
        ) from None
    return {
        model.id: (
            count_text(model.safetensors.total) if model.safetensors else "",
            next((tag[8:] for tag in model.tags or [] if tag.startswith("license:")), ""),
            bool(model.gated),
        )
        for model in found
    }


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in itertools.islice(entries, _MAX_ENTRIES) if entry.name[0] != "."]
    except OSError:
        return []


def data_files() -> list[str]:
    """In the current folder and those directly in it."""
    here = entries_of(".")
    folders = [entry.path for entry in here if entry.is_dir()][:20]
    entries = [*here, *itertools.chain.from_iterable(map(entries_of, folders))]
    return sorted(str(Path(entry.path)) for entry in entries if entry.name.endswith(DATA_SUFFIXES))[:200]


def data_variables(namespace: Mapping[str, Any]) -> Iterator[str]:
    for name, value in list(namespace.items()):
        # By name: asking isinstance would import pandas and datasets.
        table = type(value).__name__ in ("DataFrame", "Dataset", "DatasetDict")
        rows = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
        if (table or rows) and name[0] != "_":
            yield f"${name}"


def function_variables(namespace: Mapping[str, Any], kind: type = FunctionType) -> list[str]:
    """The functions, or with `type` the classes, that were defined in the notebook."""
    values = list(namespace.items())
    return [
        f"${name}"
        for name, value in values
        if isinstance(value, kind) and name[0] != "_" and value.__module__ == "__main__"
    ]
