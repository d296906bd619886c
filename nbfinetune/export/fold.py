"""Folds an adapter into its base's weights, one layer at a time.

The model is built with stand-ins that take no memory. Each layer in turn gets its real weights, is merged,
and is written and dropped. All but plain LoRA is merged by PEFT's own code.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

from nbfinetune.errors import InputError, RunError
from nbfinetune.export.shards import Reader, Writer, main_dtype, stored_tensors
from nbfinetune.model.lora_targets import tower_modules
from nbfinetune.runs.disk import free_disk

# Other starts, such as PiSSA, change the base's weights as the adapter loads, and so need them all.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NUMBERS_AT_ONCE = 2**18
_WRAPPERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)


def fold(
    model: Any,
    base: Path,
    adapter: Path | None,
    dtype: torch.dtype,
    target: Path,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    published: Path | None = None,
) -> None:
    """Writes the weights and then config.json. `model` is on the meta device, or else has its weights.

    The result has the tensor names of the `published` folder, and its towers and extras if `base` lacks them.
    """
    original = Reader(stored_tensors(published) if published else {}, model)
    layers = _Layers(model, base, dtype, original)
    total = layers.total_bytes + sum(stored.size for stored in original.unused.values()) * dtype.itemsize
    if (free := free_disk(target)) < total:
        raise InputError(
            f"The merged model takes {total / 1e9:.1f} GB, and {target.parent} has {free / 1e9:.1f} GB free. "
            "Make room, or merge into a folder on another disk."
        )
    if adapter:
        layers.adapt(adapter)
    writer = Writer(target, model, original.keys | {key: key for key in original.unused})
    with torch.no_grad():
        for tensors in layers.merged():
            writer.add(tensors)
            on_progress(min(writer.bytes, total), total)
    for key, stored in original.unused.items():
        writer.add({key: layers.narrowed(stored.read())})
    writer.finish()
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    model.config.save_pretrained(target)


def _is_stand_in(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "stands_in", False)


def _stand_in(like: torch.Tensor) -> torch.Tensor:
    """Not a meta tensor, since PEFT moves an adapter to the device of its layer."""
    tensor = torch.zeros((), dtype=like.dtype).expand(like.shape)
    tensor = torch.nn.Parameter(tensor, False) if isinstance(like, torch.nn.Parameter) else tensor
    tensor.stands_in = True  # type: ignore[attr-defined]
    return tensor


def _own(module: Any) -> dict[str, torch.Tensor]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return dict(own)


def _put(module: Any, name: str, tensor: torch.Tensor) -> None:
    is_parameter = isinstance(getattr(module, name), torch.nn.Parameter)
    setattr(module, name, torch.nn.Parameter(tensor, False) if is_parameter else tensor)


def _add_by_rows(layer: Any) -> None:
    """PEFT's sum for plain LoRA, in pieces that stay in the CPU's cache. Its own makes three fp32 copies."""
    weight, a, b = layer.base_layer.weight, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    rows = max(_NUMBERS_AT_ONCE // weight.shape[1], 64)
    for part, factor in zip(weight.data.split(rows), b.split(rows), strict=True):
        part.copy_((factor @ a).mul_(layer.scaling["default"]).add_(part))


class _Layers:
    def __init__(self, model: Any, base: Path, dtype: torch.dtype, original: Reader) -> None:
        self._model, self._base, self._dtype, self._original = model, base, dtype, original
        stored, state = stored_tensors(base), model.state_dict(keep_vars=True)
        self._reader, self._stored_dtype = Reader(stored, model), main_dtype(stored)
        by_tensor: dict[int, list[str]] = {}
        for name, tensor in state.items():
            by_tensor.setdefault(id(tensor), []).append(name)
        # For each saved tensor, all the names that it goes by: a tied head has two.
        self._names = {name: names for names in by_tensor.values() for name in names}
        self.total_bytes = sum(state[names[0]].numel() for names in by_tensor.values()) * dtype.itemsize
        self._adapted: set[str] = set()
        towers = tower_modules(model)
        self._towers = {f"{name}." for name, module in model.named_modules() if module in towers}
        for names in by_tensor.values():
            if state[names[0]].is_meta:
                stand_in = _stand_in(state[names[0]])
                for parent, _, leaf in (name.rpartition(".") for name in names):
                    setattr(model.get_submodule(parent), leaf, stand_in)

    def adapt(self, adapter: Path) -> None:
        config, weights = PeftConfig.from_pretrained(adapter), load_peft_weights(str(adapter), "cpu")
        if broken := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
            raise RunError(f"The adapter's {broken[0]} holds NaN or infinity. Merge an earlier checkpoint.")
        if getattr(config, "init_lora_weights", True) not in _PLAIN_STARTS:
            for name, module in self._model.named_modules():
                self._fill(module, f"{name}.".lstrip("."))
        wrapped = get_peft_model(self._model, config)
        for name, module in wrapped.named_modules():
            for leaf, tensor in _own(module).items():
                if _is_stand_in(tensor) and f"{name}.{leaf}" in weights:  # PEFT saves some base layers too
                    _put(module, leaf, torch.empty(tensor.shape, dtype=tensor.dtype))
        try:
            result = set_peft_model_state_dict(wrapped, weights)
        except (KeyError, RuntimeError) as error:
            raise RunError(f"The adapter in {adapter} does not fit its base model: {error}") from None
        missing = [key for key in result.missing_keys if "lora_" in key]
        for keys, problem in (
            (result.unexpected_keys, "match nothing in the model"),
            (missing, "are missing"),
        ):
            if keys:
                raise RunError(f"{len(keys)} of the keys of the adapter in {adapter} {problem}: {keys[0]}")
        wrappers = {name for name, module in self._model.named_modules() if isinstance(module, _WRAPPERS)}
        self._adapted = {name for name in self._names if name.rpartition(".")[0] in wrappers}

    def merged(self) -> Iterator[dict[str, torch.Tensor]]:
        """The tensors, a block of the model at a time: its files may fuse what its layers hold apart."""
        block: dict[str, torch.Tensor] = {}
        tied: dict[str, torch.Tensor] = {}
        place = None
        for name, tensor in self._walk(self._model, ""):
            names = self._names[name]
            parted = len(names) > 1 and not self._adapted.isdisjoint(names)
            if parted and tied.setdefault(names[0], tensor) is not tensor:
                if not torch.equal(tied[names[0]], tensor):
                    # Or loading would put the embeddings over the head.
                    self._model.config.tie_word_embeddings = False
                    self._model.config.get_text_config().tie_word_embeddings = False
                elif name not in self._original.keys:
                    continue
            if place != (place := name.split(".")[:-2]) and block:
                yield block
                block = {}
            block[name] = tensor
        yield block

    def _walk(self, module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(module, _WRAPPERS):
            module = self._merge(module, prefix)
        else:
            self._fill(module, prefix)
        for leaf, tensor in _own(module).items():
            if self._is_written(prefix + leaf):
                setattr(module, leaf, _stand_in(tensor))
                yield prefix + leaf, self.narrowed(tensor.data, prefix + leaf in self._adapted)
        for name, child in module.named_children():
            yield from self._walk(child, f"{prefix}{name}.")

    def narrowed(self, tensor: torch.Tensor, adapted: bool = False) -> torch.Tensor:
        """Tensors that the files keep more exact than the rest, such as routers, stay so."""
        usual = adapted or tensor.dtype == self._stored_dtype
        return tensor.to(self._dtype) if tensor.is_floating_point() and usual else tensor

    def _is_written(self, name: str) -> bool:
        names = self._names.get(name, [])
        is_own = name in self._original.keys or not self._adapted.isdisjoint(names)
        return bool(names) and (name == names[0] or is_own)

    def _merge(self, wrapper: Any, prefix: str) -> Any:
        if not isinstance(wrapper, ModulesToSaveWrapper):  # which has whole weights of its own
            self._fill(getattr(wrapper, "token_adapter", wrapper).get_base_layer(), prefix)
        if hasattr(wrapper, "unload_and_optionally_merge_module"):
            return wrapper.unload_and_optionally_merge_module(True, False, None)
        if type(wrapper) is lora.Linear and not (
            wrapper.lora_variant or wrapper.fan_in_fan_out or any(wrapper.lora_bias.values())
        ):
            _add_by_rows(wrapper)
        else:
            wrapper.merge()
        return wrapper.get_base_layer()

    def _fill(self, module: Any, prefix: str) -> None:
        for leaf, own in _own(module).items():
            if not self._is_written(name := prefix + leaf):
                continue
            if not _is_stand_in(own):
                if len(self._names[name]) > 1:
                    _put(module, leaf, own.data.clone())  # a merge must not reach the other of a tied pair
                continue
            # Any other published weight may have been trained since, and must not stand in for a lost one.
            sources = [self._reader, self._original] if prefix in self._towers else [self._reader]
            found = (files.get(other) for files in sources for other in self._names[name])
            tensor = next((tensor for tensor in found if tensor is not None), None)
            if tensor is None or tensor.shape != own.shape:
                raise RunError(f"The weights in {self._base} have no {name} of the shape {list(own.shape)}.")
            if name in self._adapted and tensor.dtype != self._dtype:
                tensor = tensor.float()  # so that the sum is rounded once
            _put(module, leaf, tensor)
