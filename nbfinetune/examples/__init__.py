"""What the example notebooks need: data that they generate for themselves, and a model to start from."""

import os
from typing import Literal

from filelock import FileLock

from nbfinetune.errors import InputError
from nbfinetune.launch.child import call
from nbfinetune.notebook.panel import choices
from nbfinetune.runs.home import private_folder

__all__ = ["default_model", "toy_model"]


def default_model() -> str:
    """The one in NBFINETUNE_EXAMPLE_MODEL, or else an ungated instruct model that suits this machine."""
    return os.environ.get("NBFINETUNE_EXAMPLE_MODEL") or choices.default_model()


def toy_model(family: Literal["llama", "phi3", "mixtral"]) -> str:
    """The folder of a tiny model with random weights. It knows nothing, and tries a recipe out."""
    if family not in ("llama", "phi3", "mixtral"):
        raise InputError(f"There is no toy model of the family {family!r}. Choose llama, phi3 or mixtral.")
    folder = private_folder("cache") / f"toy-{family}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            call("nbfinetune.model.toy:write_toy", folder=folder, model_type=family)
    return str(folder)
