"""Reads a model's files one tensor at a time, and writes them one shard at a time."""

import copy
import math
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from nbfinetune.model.tensor_files import Entry, entries
from nbfinetune.runs.files import read_json, write_json

SHARD_BYTES = 10**9
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Stored(NamedTuple):
    read: Callable[[], torch.Tensor]
    dtype: torch.dtype | None
    """None if it is not a usual floating type."""
    size: int


def _from_safetensors(name: str, entry: Entry) -> torch.Tensor:
    if not entry.is_float:
        with safe_open(entry.path, "pt") as other:
            return other.get_tensor(name).clone()
    tensor = torch.empty(entry.shape, dtype=_FLOATS[entry.dtype])
    entry.read_into(tensor.view(-1).view(torch.uint8).numpy())
    return tensor


def _from_mxfp4(blocks: Stored, scales: Stored) -> torch.Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks.read(), scales.read(), rows_per_chunk=2**18)


def _from_pickle(path: Path, name: str) -> torch.Tensor:
    return _pickled(path)[name].clone()


def _pickled(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _files(folder: Path, name: str) -> list[Path]:
    if (folder / name).is_file():
        return [folder / name]
    index = read_json(folder / f"{name}.index.json") or {"weight_map": {}}
    return [path for shard in sorted(set(index["weight_map"].values())) if (path := folder / shard).is_file()]


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """MXFP4's blocks and scales count as the one tensor that they unpack to."""
    found = {}
    for path in _files(folder, "model.safetensors"):
        for name, entry in entries(path).items():
            read = partial(_from_safetensors, name, entry)
            found[name] = Stored(read, _FLOATS.get(entry.dtype), math.prod(entry.shape))
    for name in [name for name in found if name.endswith("_blocks")]:
        if (scales := f"{name.removesuffix('_blocks')}_scales") in found:
            packed = found.pop(name)
            read = partial(_from_mxfp4, packed, found.pop(scales))
            found[name.removesuffix("_blocks")] = Stored(read, torch.bfloat16, 2 * packed.size)
    for path in [] if found else _files(folder, "pytorch_model.bin"):
        for name, tensor in _pickled(path).items():
            dtype = tensor.dtype if tensor.is_floating_point() else None
            found[name] = Stored(partial(_from_pickle, path, name), dtype, tensor.numel())
    return found


def main_dtype(stored: dict[str, Stored]) -> torch.dtype | None:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        if tensor.dtype:
            sizes[tensor.dtype] += tensor.size
    return max(sizes, key=sizes.__getitem__, default=None)


class Reader:
    """A folder's tensors under the names that the model gives them.

    Files differ from the model in prefixes and old names, and hold experts apart that it fuses. The
    rules are those that Transformers itself loads by.
    """

    def __init__(self, stored: dict[str, Stored], model: Any) -> None:
        self._model, self._stored = model, stored
        self.keys: dict[str, str] = {}
        """By the model's name for it, the key of each tensor that is stored as the model holds it."""
        self.unused: dict[str, Stored] = {}
        """What the model does not load, such as the layers that predict several tokens at once."""
        self._converters: dict[str, Any] = {}
        rules, known = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if name not in known:
                self.unused[key] = stored[key]
                continue
            if pattern is None:
                self.keys[name] = key
                continue
            if name not in self._converters:
                rule = next(rule for rule in converters if pattern in rule.source_patterns)
                self._converters[name] = copy.deepcopy(rule)
            self._converters[name].add_tensor(name, key, pattern, stored[key].read)
        self._converted: dict[str, torch.Tensor] = {}

    def get(self, name: str) -> torch.Tensor | None:
        if name in self.keys:
            return self._stored[self.keys[name]].read()
        for first, converter in list(self._converters.items()):
            # One stored tensor may become several, and is filed under the first.
            targets = converter.target_patterns
            if name in (first.replace(targets[0], target) for target in targets):
                del self._converters[first]
                made = converter.convert(first, model=self._model, config=self._model.config)
                self._converted |= {k: v[0] if isinstance(v, list) else v for k, v in made.items()}
        return self._converted.pop(name, None)


class Writer:
    """Writes tensors under the `keys` given for them, and the others as `save_pretrained` would."""

    def __init__(self, folder: Path, model: Any, keys: dict[str, str]) -> None:
        self._folder, self._model, self._keys = folder, model, keys
        self._waiting: dict[str, torch.Tensor] = {}
        self._shards: list[list[str]] = []
        self._waiting_bytes = self.bytes = 0

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        """They go into one shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._waiting and self._waiting_bytes + size > SHARD_BYTES:
            self._flush()
        self._waiting |= tensors
        self._waiting_bytes += size
        self.bytes += size

    def _flush(self) -> None:
        tensors = {self._keys[name]: self._waiting.pop(name) for name in self._keys.keys() & self._waiting}
        tensors |= revert_weight_conversion(self._model, self._waiting)
        self._waiting, self._waiting_bytes = {}, 0
        for name, tensor in tensors.items():
            tensors[name] = tensor.contiguous()
        save_file(tensors, self._folder / f"{len(self._shards)}.shard", {"format": "pt"})
        self._shards.append(list(tensors))

    def finish(self) -> None:
        self._flush()
        count = len(self._shards)
        places: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            file = "model.safetensors" if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            path = (self._folder / f"{number}.shard").rename(self._folder / file)
            path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors would let only its owner read it
            places |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self.bytes}, "weight_map": places}
            write_json(self._folder / "model.safetensors.index.json", index)
