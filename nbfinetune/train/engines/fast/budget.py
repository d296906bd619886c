"""Cuts a step into pieces that fit the memory, and says how many layers each must recompute."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from nbfinetune.plan.memory.budget import MemoryBudget
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.model import FlatModel
from nbfinetune.train.schedule import balance


class Budget(MemoryBudget):
    @classmethod
    def measure(cls, model: FlatModel, free: Callable[[], int]) -> Self:
        """Runs the layers on two short rows, and weighs what they keep."""
        small, large = _kept_bytes(model, 16), _kept_bytes(model, 48)
        kept = max((more - less) // 32 for less, more in zip(small, large, strict=True))
        size, (words, width) = model.shop.dtype.itemsize, model.head.shape
        exact_copy = 4 if model.shop.ops is plain and size < 4 else 0
        largest = max(projection.scratch_bytes for layer in model.layers for projection in layer.projections)
        return cls(
            free=free(),  # only now has cuBLAS taken its workspace
            on_gpu=model.shop.device.type == "cuda",
            layers=len(model.layers),
            kept=kept,
            kept_fixed=max(max(small) - 16 * kept, 0),
            stream=width * size,
            logits=words * (size + exact_copy),
            scratch=largest + (words * width * 8 if model.head.requires_grad else 0),
        )


def cut(lengths: Sequence[int], most_tokens: int) -> list[list[int]]:
    """The fewest pieces of about equal size. A row is never split, however long."""
    if not lengths:
        return []
    for count in range(min(-(-sum(lengths) // max(most_tokens, 1)), len(lengths)), len(lengths) + 1):
        pieces = balance(lengths, count)
        if all(len(piece) == 1 or sum(lengths[row] for row in piece) <= most_tokens for piece in pieces):
            break
    return pieces


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


@torch.no_grad()
def _kept_bytes(model: FlatModel, tokens: int) -> list[int]:
    row = np.zeros(tokens + 1, dtype=np.int64)
    stream, at = model.embed(
        PackedBatch.of([{"input_ids": row, "labels": row}], model.shop.device), train=False
    )
    by_autograd: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        by_autograd.append(tensor.detach())
        return by_autograd[-1]

    sizes = []
    for layer in model.layers[:-1] or model.layers:  # the last keeps less, unless every token is trained
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            saved = layer.forward(stream, at)[1]
        storages = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
            for t in _tensors_in([saved, by_autograd])
        }
        weights = {parameter.untyped_storage().data_ptr() for parameter in layer.module.parameters()}
        sizes.append(sum(size for address, size in storages.items() if address not in weights))
        by_autograd.clear()
    return sizes
