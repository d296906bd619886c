"""Whether runs can be removed: they have ended, no other run reads their files, and none is being resumed."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe.load import read_keys
from nbfinetune.runs.files import hold_lock, read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.home import home
from nbfinetune.runs.status import status_of


@contextmanager
def being_removed(folder: RunFolder) -> Iterator[None]:
    """Meanwhile the run shows as being deleted, and cannot be resumed."""
    lock = hold_lock(folder.removing)
    try:
        os.utime(folder.path)  # a listing looks at an ended run again only if this has changed
        yield
    finally:
        os.close(lock)


@contextmanager
def kept(folder: RunFolder) -> Iterator[None]:
    """Meanwhile a removal waits."""
    with folder.removing.open("a+b") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"The run {folder.name} is being deleted.") from None
        yield


def check_removable(folders: Sequence[RunFolder]) -> None:
    for folder in folders:
        if not status_of(folder).ended:
            raise InputError(f"The run {folder.name} has not ended. First: nbfinetune stop {folder.name}")
    going = {folder.path.resolve(): folder for folder in folders}
    # By the recipe and not by run.json, which a run that is just being started does not have yet.
    places = {(home() / "runs").resolve(), *(path.parent for path in going)}
    others = [RunFolder(path.parent) for place in places for path in sorted(place.glob("*/recipe.yaml"))]
    needs = [(other.name, _needs(other)) for other in others if other.path.resolve() not in going]
    for path, folder in going.items():
        if names := [name for name, needed in needs if any(each.is_relative_to(path) for each in needed)]:
            raise InputError(
                f"The run {folder.name} is needed by {', '.join(names)}, whose model or data is in its "
                f"folder. Nothing was removed. Keep it, or first: nbfinetune rm {names[0]}"
            )


def _needs(folder: RunFolder) -> set[Path]:
    """What a resume, a merge or an evaluation of this run may read, with links followed."""
    named: list[Any] = []
    with suppress(InputError, OSError, ValueError):  # a damaged run must not keep others from being removed
        keys = read_keys(folder.recipe_file)
        named.append({key: value for key, value in keys.items() if key != "compute"})
        plan = read_json(folder.plan_file) or {}
        for model in _paths_in([keys.get("model"), plan.get("model_dir")]):
            adapter = read_json(model / "adapter_config.json") or {}
            named += [str(model), adapter.get("base_model_name_or_path")]
            named += [str(file) for file in model.glob("*") if file.is_symlink()]
    return {Path(os.path.realpath(path)) for path in _paths_in(named)}


def _paths_in(value: Any) -> Iterator[Path]:
    """A stored recipe's paths are absolute."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and value.startswith("/") and "\0" not in value:
        yield Path(value)
