"""A layer's experts, kept in 4 bits and unpacked for each product.

A stack of zeros that takes no memory keeps their place, so PEFT names and nests its adapters as on the 16-bit
model. With bitsandbytes' own parametrization it would swap their names.
"""

from abc import ABC, abstractmethod
from typing import Any, Self

from torch import Tensor, nn


class PackedStack(ABC):
    unpacked_bytes: int

    def __deepcopy__(self, _: Any) -> Self:
        return self  # it never changes, and the runs of a sweep share it

    @abstractmethod
    def unpacked(self) -> Tensor: ...


def put_packed(model: nn.Module, name: str, stack: PackedStack, zero: Tensor) -> nn.Parameter:
    """Returns what takes the place of the parameter `name`."""
    path, _, leaf = name.rpartition(".")
    experts = model.get_submodule(path)
    vars(experts).setdefault("packed_stacks", {})[leaf] = stack
    return nn.Parameter(zero.expand_as(getattr(experts, leaf)), requires_grad=False)
