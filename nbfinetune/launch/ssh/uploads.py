"""Which of this machine's files a recipe needs on the host, and the recipe that names them there."""

import glob
import os
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.plan.hub import earlier_run
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.data import FROZEN_PREFIX
from nbfinetune.recipe.freeze import IMAGES_SUFFIX
from nbfinetune.recipe.function import Function
from nbfinetune.runs.files import read_json

_PATH_KEYS = (
    *("source", "eval", "formatting_func", "chat_template", "data", "image_folder", "samples", "images"),
    *("reward", "tools", "environment_factory"),
)


def model_for_host(recipe: Recipe, key: str = "model") -> str:
    """An earlier run is named by its folder on the host. Any other model keeps its name."""
    if not (run := earlier_run(name := getattr(recipe, key))):
        return name
    mirrored = read_json(run.remote)
    if not (mirrored and mirrored["folder"] and run.asked().compute.host == recipe.compute.host):
        raise InputError(
            f"{key}: the run {run.name} is not on {recipe.compute.host}. Merge it, and give that folder."
        )
    return mirrored["folder"]


def _models_of(recipe: Recipe) -> list[str]:
    return [key for key in ("model", "teacher") if getattr(recipe, key)]


def keys_for_host(recipe: Recipe) -> dict[str, Any]:
    keys = recipe.model_dump(mode="json", exclude_unset=True)
    del keys["compute"]["host"]
    return keys | {key: model_for_host(recipe, key) for key in _models_of(recipe)}


def function_for_host(function: Function) -> dict[str, Any]:
    keys = function.model_dump(mode="json", exclude_unset=True, exclude={"folder", "path"})
    del keys["compute"]["host"]
    return keys | {"python": function.python}


def _files_at(text: str) -> list[Path]:
    matches = [text] if Path(text).exists() else glob.glob(text, recursive=True)  # noqa: PTH207
    files = [Path(match) for match in matches if Path(match).is_file()]
    for match in matches:
        for parent, folders, names in os.walk(match):
            folders[:] = [name for name in folders if name[0] != "."]  # such as .git
            files += [Path(parent, name) for name in names if name[0] != "."]
    return files


def with_uploads(recipe: Recipe, uploads: str) -> tuple[dict[str, Any], list[Path]]:
    """For a frozen recipe, whose paths are absolute. A file goes under `uploads`, by its whole path."""
    files: list[Path] = []

    def moved(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: moved(item, name) if name in _PATH_KEYS else item for name, item in value.items()}
        if isinstance(value, list):
            return [moved(item, key) for item in value]
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        value = os.path.normpath(value)
        files.extend(_files_at(value))
        files.extend(Path(value).with_suffix(IMAGES_SUFFIX).glob("*") if FROZEN_PREFIX in value else ())
        return (uploads if Path(value).exists() else glob.escape(uploads)) + value

    keys = moved(keys_for_host(recipe), "")
    for key in _models_of(recipe):
        if not earlier_run(name := getattr(recipe, key)) and Path(name).is_dir():
            model = Path(os.path.normpath(name))
            inside = [*model.iterdir(), *model.glob("additional_chat_templates/*")]
            files += [path for path in inside if path.is_file() and path.name[0] != "."]
            keys[key] = uploads + str(model)
    return keys, list(dict.fromkeys(files))
