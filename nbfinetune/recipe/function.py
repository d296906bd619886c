"""What a run of the user's own code was asked to do. It stands where other runs have a recipe."""

import sys
from typing import Any

from pydantic import ValidationError

from nbfinetune.errors import InputError
from nbfinetune.recipe.compute import Compute
from nbfinetune.recipe.messages import explain
from nbfinetune.recipe.section import Section

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_OF_RECIPES = ("strategy", "offload", "deepspeed")


class Function(Section):
    name: str
    compute: Compute
    python: str = PYTHON
    """Pickled code runs on no other version."""
    folder: str = ""
    """The notebook's, from which the function's relative paths count."""
    path: list[str] = []
    """Where the notebook finds modules that are not installed."""
    secrets: list[str] = []
    """The variables whose values the function holds. The pickle has these names in their place."""

    def check_python(self) -> None:
        if self.python != PYTHON:
            raise InputError(
                f"{self.name} was sent from Python {self.python}, and would run on {PYTHON}. Code travels "
                "only between equal versions: change the notebook's, or that of the host or container."
            )


def compute_of(keys: dict[str, Any]) -> Compute:
    try:
        return Compute(**keys)
    except ValidationError as error:
        raise InputError(explain(error, Compute)) from None


def compute_for_function(keys: dict[str, Any]) -> Compute:
    compute = compute_of(keys)
    for key in _OF_RECIPES:
        if getattr(compute, key) != getattr(Compute(), key):
            raise InputError(f"{key}: your own code decides how to shard. Set it there, as in a Trainer's.")
    if "model" in compute.stage:
        raise InputError("stage: your own code loads its own model. Only `environment` can be staged.")
    return compute
