"""QLoRA for a mixture's experts, which are most of its weights.

Transformers quantises only Linear layers, and a layer's experts are one stacked tensor. Here each stack is
quantised as it loads.
"""

from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from torch import Tensor
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from nbfinetune.model import mxfp4_experts, routed_experts
from nbfinetune.model.packed_stacks import PackedStack, put_packed

_METHOD = "nbfinetune_4bit"
_BLOCK = 64
_BLOCKS_AT_ONCE = 2**24  # bitsandbytes counts weights in 32 bits, and a stack can have more


class _Nf4Stack(PackedStack):
    """In NF4 with quantised scales, like the Linear layers."""

    def __init__(self, stack: Tensor) -> None:
        self._shape, self.unpacked_bytes = stack.shape, stack.nbytes
        self._pieces = [
            quantize_4bit(piece, blocksize=_BLOCK, compress_statistics=True, quant_type="nf4")
            for piece in stack.reshape(-1, _BLOCK).split(_BLOCKS_AT_ONCE)
        ]

    def unpacked(self) -> Tensor:
        pieces = [dequantize_4bit(*piece) for piece in self._pieces]
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(self._shape)


def _holder(model: Any, name: str) -> Any:
    """The experts, if `name` is one of their stacks that can be quantised."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    return module if leaf in routed_experts.stacks_of(module) else None


class _Pack(ConversionOps):
    def __init__(self, for_linears: ConversionOps) -> None:
        self._for_linears = for_linears

    def convert(self, input_dict: dict[str, Any], *_: Any, **options: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in input_dict.items():
            model, stack = options["model"], value[0] if isinstance(value, list) else value
            if not (experts := _holder(model, name)):
                found |= self._for_linears.convert({name: value}, **options)
            elif name.rpartition(".")[2] in getattr(experts, "packed_stacks", {}):  # it came in MXFP4
                found[name] = stack
            else:
                found[name] = put_packed(model, name, _Nf4Stack(stack), stack.new_zeros(()))
        return found


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    def __init__(self, quantization_config: Any, **options: Any) -> None:
        # To PEFT and the rest of Transformers it is an ordinary 4-bit model.
        usual = BitsAndBytesConfig.from_dict(quantization_config.to_dict())
        usual.quant_method = QuantizationMethod.BITS_AND_BYTES
        super().__init__(usual, **options)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        is_linear = super().param_needs_quantization(model, param_name, **options)
        return is_linear or _holder(model, param_name) is not None

    def get_quantize_ops(self) -> Any:
        return _Pack(super().get_quantize_ops())

    def get_weight_conversions(self) -> list[Any]:
        return [*super().get_weight_conversions(), *mxfp4_experts.conversions()]

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        for module in model.modules():
            if hasattr(module, "packed_stacks"):  # any other implementation would read the zeros
                module.config._experts_implementation = routed_experts.NAME
        return super().postprocess_model(model, **options)


def with_experts(config: Any) -> Any:
    """Makes a BitsAndBytesConfig cover experts too."""
    config.quant_method = _METHOD
    return config
