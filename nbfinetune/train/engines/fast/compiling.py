"""Compiles the kernels of a pass on several cores. Triton alone compiles each at its first launch."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import triton

from nbfinetune.system import usable_cores

_MOST_THREADS = 12


@contextmanager
def compiling_only(device: torch.device) -> Iterator[None]:
    """Inside, no Triton kernel is launched, so whatever is computed is garbage."""
    run, kernels = triton.JITFunction.run, dict[int, Any]()

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        found = run(kernel, *arguments, **options | {"warmup": True})
        kernels[id(found)] = found

    def load(kernel: Any) -> None:
        """Asking for its launcher builds that, with the C compiler."""
        with torch.cuda.device(device):
            (kernel.result() if hasattr(kernel, "result") else kernel)[1, 1, 1]

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        with triton.AsyncCompileMode(pool), patch.object(triton.JITFunction, "run", compile_only):
            yield
        list(pool.map(load, kernels.values()))
