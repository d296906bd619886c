"""Checks a recipe on its host, and keeps the run's mirror going."""

import hashlib
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.launch.script import write_environment
from nbfinetune.launch.ssh.connection import ask_once, connect, reply
from nbfinetune.launch.ssh.uploads import function_for_host, keys_for_host
from nbfinetune.recipe import Compute, Recipe
from nbfinetune.recipe.function import Function
from nbfinetune.runs.checkpoints import Checkpoint
from nbfinetune.runs.files import hold_lock, is_locked, read_json, write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.home import home, private_folder
from nbfinetune.runs.status import Status, status_of
from nbfinetune.supervisor.processes import module_command, start_detached


def check_on_host(recipe: Recipe, name: str, dry_run: bool = False) -> dict[str, Any]:
    """`device` and `world_size`; in a dry run, `launch`."""
    # The data is not there yet, nor is a function or a model that will be sent.
    later: dict[str, Any] = {"data": Recipe(model="any", data="any").data}
    later |= {
        key: ["any:any"] * len(functions)
        for key in ("reward", "tools")
        if (functions := getattr(recipe, key))
    }
    later |= {"environment_factory": "any:any"} if recipe.environment_factory else {}
    later |= {"samples": None} if recipe.samples else {}
    keys = keys_for_host(recipe.model_copy(update=later))
    for key in ("model", "teacher"):
        if getattr(recipe, key) and Path(getattr(recipe, key)).expanduser().is_dir():
            keys[key] = "any"
    return ask_once(recipe.compute, do="check", name=name, recipe=keys, dry_run=dry_run)


def check_function_on_host(function: Function, name: str) -> dict[str, Any]:
    return ask_once(function.compute, do="check", name=name, function=function_for_host(function))


def checkpoints_on_host(folder: RunFolder) -> list[Checkpoint]:
    if not (folder.is_at_home() and _consent(folder).exists()):
        raise InputError(
            f"The run {folder.name} is only a copy of a mirror, and its checkpoints are on a host."
        )
    found = ask_once(folder.asked().compute, do="checkpoints", name=_name_on_host(folder))["checkpoints"]
    return [Checkpoint(Path(), step, eval_loss) for step, eval_loss in found]


def start_on_host(
    folder: RunFolder, number: int, start: dict[str, Any], moved: Compute | None = None
) -> None:
    """Leaves word of the attempt that is wanted. The mirror sees to it, whenever it has a connection."""
    # A name that is this run's alone lets the mirror ask twice and get one run.
    first = {"name": f"{folder.name[:70]}-{uuid.uuid4().hex[:8]}", "folder": None}
    state = read_json(folder.remote) or first
    if state["folder"]:
        try:
            folder.attempt(number).path.mkdir()
        except FileExistsError:
            raise InputError(f"The run {folder.name} has just been resumed from elsewhere.") from None
    else:  # the host has not had a first attempt
        number = 1
        folder.attempt(1).path.mkdir(parents=True, exist_ok=True)
        folder.attempt(1).stop_request.unlink(missing_ok=True)
    if moved:
        write_json(folder.attempt(number).compute, moved.model_dump(mode="json", exclude_unset=True))
    write_environment(folder.asked().compute, folder.attempt(number))  # so that views know what to hide
    lock = hold_lock(folder.mirror_lock)  # the last attempt's mirror is just ending
    write_json(folder.attempt(number).start, start | {"time": time.time()})
    write_json(
        folder.remote, state | {"attempt": number, "started": False, "status": asdict(Status("queued"))}
    )
    private_folder("hosts")
    _consent(folder).touch()
    folder.publish()
    _start_mirror(folder, lock)


def _consent(folder: RunFolder) -> Path:
    """A mirror logs in and runs compute.setup. Looking at a folder that somebody sent must not do that."""
    compute = folder.asked().compute
    return home() / "hosts" / hashlib.sha256(repr((compute.host, compute.setup)).encode()).hexdigest()


def revive_mirror(folder: RunFolder) -> None:
    """The mirror ends with this machine, and the run does not."""
    if folder.remote.exists() and not status_of(folder).ended and not is_locked(folder.mirror_lock):
        if not (folder.is_at_home() and _consent(folder).exists()):
            return
        try:
            lock = hold_lock(folder.mirror_lock, wait=False)
        except (BlockingIOError, PermissionError):
            return
        _start_mirror(folder, lock)


def remove_on_hosts(folders: Sequence[RunFolder]) -> list[str]:
    """The copies of those that are mirrors: all, or none if a host refuses. Returns a line for each."""
    going = {folder.path.resolve() for folder in folders}
    # A mirror that was copied has the same run on the host, which goes with the last of them.
    kept = {_name_on_host(other) for other in RunFolder.all() if other.path.resolve() not in going}
    groups: dict[Path, list[RunFolder]] = {}
    said = []
    for folder in (folder for folder in folders if folder.remote.exists()):
        if folder.is_at_home() and _consent(folder).exists() and _name_on_host(folder) not in kept:
            groups.setdefault(_consent(folder), []).append(folder)
        else:
            said.append(
                f"Left {_name_on_host(folder)} on its host: {folder.name} is only a copy of its mirror."
            )
    for dry_run in (True, False) if len(groups) > 1 else (False,):
        for group in groups.values():
            said += _remove_on_host(group, dry_run)
    return said


def _name_on_host(folder: RunFolder) -> str | None:
    return (read_json(folder.remote) or {}).get("name")


def _remove_on_host(folders: list[RunFolder], dry_run: bool) -> list[str]:
    compute = folders[0].asked().compute
    try:
        with connect(compute) as wire:
            wire.send(do="remove", names=list(map(_name_on_host, folders)), dry_run=dry_run)
            return [f"Removed {compute.host}:{path}" for path in reply(wire)["removed"]]
    except ConnectionError as error:
        raise InputError(
            f"{folders[0].name} has a copy on {compute.host}, which cannot be reached: {error}\n"
            f"The run is kept. Try again later; if the host is gone for good, delete {folders[0].path}."
        ) from None
    except InputError as error:
        raise InputError(f"On {compute.host}: {error}") from None


def _start_mirror(folder: RunFolder, lock: int) -> None:
    try:
        start_detached(module_command("nbfinetune.launch.ssh.mirror", folder.path), folder.mirror_log, [lock])
    finally:
        os.close(lock)
