"""What the ranks of a function's run returned."""

import os
from typing import Any

from nbfinetune.errors import InputError, RunError
from nbfinetune.recipe.pickles import unpack
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of


def results_of(folder: RunFolder) -> list[Any]:
    if not folder.function():
        raise InputError(f"The run {folder.name} trained a recipe. Its result is run.output.")
    if status_of(folder).state != "finished":
        raise RunError(
            f"The run {folder.name} was stopped before its code returned. run.resume() runs it again."
        )
    paths = [folder.result(rank) for rank in range(read_json(folder.attempts()[-1].start)["world_size"])]
    if any(path.stat().st_uid != os.getuid() for path in paths):
        raise InputError(
            f"The results of {folder.name} are another user's pickles, and reading them would run that "
            "user's code. If you trust it, copy the run's folder and open the copy."
        )
    return [unpack(path.read_bytes(), missing="***") for path in paths]
