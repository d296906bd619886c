"""What the panel offers to choose from: models, and the data that is at hand."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nbfinetune.plan.hardware import visible_gpus

# Instruct models that need no token, smallest first, each with the GPU memory in GiB from which it is the
# default: over twice its 16-bit weights, to leave room for activations.
_UNGATED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 2,
    "Qwen/Qwen2.5-1.5B-Instruct": 7,
    "Qwen/Qwen3-4B-Instruct-2507": 18,
}
MODELS = [*_UNGATED, "meta-llama/Llama-3.2-3B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"]

_DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".jsonl.gz", ".csv.gz")
_MAX_ENTRIES = 2000  # looked at in one folder, as a notebook may sit in a huge one


def default_model() -> str:
    """An ungated instruct model that suits the emptiest GPU; with no GPU, one small enough for a CPU."""
    free = max((gpu.free_bytes for gpu in visible_gpus()), default=0) / 2**30
    return [model for model, needed in _UNGATED.items() if needed <= free][-1]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in itertools.islice(entries, _MAX_ENTRIES) if entry.name[0] != "."]
    except OSError:
        return []


def data_files() -> list[str]:
    """In the current folder and those directly in it."""
    here = _entries(".")
    folders = [entry.path for entry in here if entry.is_dir()][:20]
    entries = [*here, *itertools.chain.from_iterable(map(_entries, folders))]
    return sorted(str(Path(entry.path)) for entry in entries if entry.name.endswith(_DATA_SUFFIXES))[:200]


def data_variables(namespace: Mapping[str, Any]) -> Iterator[str]:
    for name, value in list(namespace.items()):
        # By name: asking isinstance would import pandas and datasets.
        table = type(value).__name__ in ("DataFrame", "Dataset", "DatasetDict")
        rows = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
        if (table or rows) and name[0] != "_":
            yield f"${name}"
