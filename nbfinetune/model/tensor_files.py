"""Reads parts of a safetensors file with no torch, which its own reader needs for bf16."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbfinetune.errors import RunError

_FLOATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


@dataclass(frozen=True)
class Entry:
    """Where one tensor lies."""

    path: Path
    dtype: str
    shape: list[int]
    start: int

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def read_into(self, room: np.ndarray, skip: int = 0) -> None:
        # safetensors would map the file, which makes a small tensor hold on to several times its size.
        with self.path.open("rb") as file:
            file.seek(self.start + skip)
            if file.readinto(room.data) != room.nbytes:
                raise _damaged(self.path)

    def rows(self, first: int, count: int) -> np.ndarray:
        """In fp32. Fewer if the tensor ends before."""
        rows = np.empty((min(count, self.shape[0] - first), math.prod(self.shape[1:])), _FLOATS[self.dtype])
        self.read_into(rows, first * rows.strides[0])
        # A bf16 number is the upper half of an fp32 one.
        return (rows.astype("<u4") << 16).view("<f4") if self.dtype == "BF16" else rows.astype("<f4")


def _damaged(path: Path) -> RunError:
    return RunError(f"{path} is cut short, or holds no weights. Remove it, and get it again.")


def entries(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            # The first bytes of any other file, such as a Git LFS pointer, make an enormous length.
            header = json.loads(file.read(length) if length < path.stat().st_size else b"")
        except ValueError:
            raise _damaged(path) from None
    return {
        name: Entry(path, entry["dtype"], entry["shape"], 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
        if name != "__metadata__"
    }
