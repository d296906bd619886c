"""The recipe's `sweep:`: values to try for some keys."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

MOST_RUNS = 64  # each run that waits is a process
HALVING = "halving"
_EXAMPLE = "such as {lora.r: [8, 16], train.learning_rate: [1e-4, 2e-4]}"


def _dotted(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def checked_grid(given: Any) -> dict[str, Any]:
    """With dotted keys. Nested ones, which the override `sweep.lora.r=[8,16]` makes, mean the same."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ValueError(f"must give a list of values for each key, {_EXAMPLE}")
    grid = {}
    if not isinstance(halving := given.get(HALVING, False), bool):
        raise ValueError("halving is true or false")
    for key, values in _dotted({key: value for key, value in given.items() if key != HALVING}):
        values = values.tolist() if hasattr(values, "tolist") else values
        if key.partition(".")[0] == "sweep":
            raise ValueError("a sweep cannot vary `sweep` itself")
        if not isinstance(values, list | tuple | range) or not values:
            raise ValueError(f"{key} needs a list of values, {_EXAMPLE}")
        grid[key] = values
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise ValueError(f"that is {count:,} runs, and a sweep may have {MOST_RUNS}. Try fewer values")
    if halving and count < 2:
        raise ValueError(f"halving needs values to choose among, {_EXAMPLE}")
    return {key: list(values) for key, values in grid.items()} | ({HALVING: True} if halving else {})


def points_of(sweep: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination. The last key changes fastest."""
    grid = {key: values for key, values in sweep.items() if key != HALVING}
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
