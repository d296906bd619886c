"""QLoRA on experts that are published in MXFP4, as gpt-oss's are. They stay as they are, and lose nothing."""

from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.mxfp4 import FP4_VALUES

from nbfinetune.model.packed_stacks import PackedStack, put_packed

_BLOCKS_AT_ONCE = 2**21


class Mxfp4Stack(PackedStack):
    def __init__(self, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        """A block is 32 weights in 16 bytes, and its scale is an exponent."""
        self._shape, self.unpacked_bytes = (*scales.shape[:2], -1), 2 * blocks.numel() * dtype.itemsize
        self._blocks, self._scales = blocks.flatten(0, 2).byte(), scales.reshape(-1, 1).byte()
        values = torch.tensor(FP4_VALUES, dtype=dtype, device=blocks.device)
        # For each byte its two weights, the low one first, as one number.
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)
        self._pairs = pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64)[:, 0]
        self._dtype = dtype

    def unpacked(self) -> Tensor:
        pairs = self._pairs.new_empty(self._blocks.shape)
        for blocks, out in zip(
            self._blocks.split(_BLOCKS_AT_ONCE), pairs.split(_BLOCKS_AT_ONCE), strict=True
        ):
            torch.index_select(self._pairs, 0, blocks.flatten().int(), out=out.view(-1))
        scales = torch.exp2(self._scales.to(torch.float32) - 127).to(self._dtype)
        return pairs.view(self._dtype).mul_(scales).view(self._shape).mT


class _Keep(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *_: Any, **options: Any) -> dict[str, Any]:
        model, name = options["model"], options["full_layer_name"]
        # Transformers has cast the bytes to the model's type, which holds them exactly.
        (blocks,), (scales,) = (input_dict[key] for key in sorted(input_dict))
        stack = Mxfp4Stack(blocks, scales, blocks.dtype)
        return {name: put_packed(model, name, stack, blocks.new_zeros(()))}


def conversions() -> list[WeightConverter]:
    return [
        WeightConverter([f"experts.{name}_blocks", f"experts.{name}_scales"], f"experts.{name}", [_Keep()])
        for name in ("gate_up_proj", "down_proj")
    ]
