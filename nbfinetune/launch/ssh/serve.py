"""python -m nbfinetune.launch.ssh.serve: the host's end. Any request may be repeated after a cut."""

import os
import sys
from dataclasses import asdict
from typing import Any

from nbfinetune import __version__
from nbfinetune.launch import slurm
from nbfinetune.launch.attempt import resume_attempt, start_attempt, stop_attempt
from nbfinetune.launch.checks import check_machine, describe_launch
from nbfinetune.launch.ssh.wire import GREETING, Wire, grows, stamp
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.plan.fork import Fork
from nbfinetune.plan.hardware.placement import Placement, expected_placement
from nbfinetune.recipe import Compute, Recipe
from nbfinetune.recipe.function import Function
from nbfinetune.recipe.load import dump_yaml, load_recipe
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import hold_lock, write_bytes, write_json, write_text
from nbfinetune.runs.folder import UPLOADS, RunFolder, check_name
from nbfinetune.runs.home import home, private_folder
from nbfinetune.runs.removal import check_removable
from nbfinetune.runs.status import Status, status_of

_WHILE_RUNNING = (
    "plan.json",
    "data/sources.arrow",
    "slurm-*.log",
    "attempts/[0-9]*/start.json",
    "attempts/[0-9]*/*.jsonl",
    "attempts/[0-9]*/*.log",
)
_AT_THE_END = (
    "output/**/*",
    "base/*",
    "teacher/*/*",
    "data/tokenizer/*",
    "data/*.arrow",
    "data/images/*",
    "results/*",
)


def _checked(request: dict[str, Any]) -> tuple[Recipe | Function, Placement]:
    if "function" in request:
        function = Function(**request["function"])
        function.check_python()
        return function, expected_placement(function.compute)
    recipe = load_recipe(request.get("recipe") or {})
    return recipe, check_before_launch(recipe)


def _check(folder: RunFolder, request: dict[str, Any]) -> dict[str, Any]:
    asked, placement = _checked(request)
    if isinstance(asked, Recipe) and request["dry_run"]:
        return {"launch": describe_launch(asked, folder, placement)}
    check_machine(asked, folder)
    return {"device": "cuda" if placement.on_gpu else "cpu", "world_size": placement.ranks}


def _open(folder: RunFolder) -> dict[str, Any]:
    private_folder("runs")  # before the first upload
    folder.path.mkdir(mode=0o700, exist_ok=True)
    uploads = folder.path / UPLOADS
    have = {
        str(path.relative_to(uploads)): path.stat().st_size for path in uploads.rglob("*") if path.is_file()
    }
    return {"folder": str(folder.path), "attempts": len(folder.attempts()), "have": have}


def _start(folder: RunFolder, request: dict[str, Any]) -> dict[str, Any]:
    turn = hold_lock(folder.mirror_lock)  # the server of a connection that was cut may still be at work
    try:
        if not folder.attempts():
            asked, placement = _checked(request)
            if isinstance(asked, Function):
                write_bytes(folder.code, (folder.path / UPLOADS / request["code"]).read_bytes())
                write_json(folder.function_file, request["function"])
            else:
                write_text(folder.recipe_file, dump_yaml(request["recipe"]))
            if fork := request.get("fork"):
                Fork(**fork).take_from(_folder_named(fork["on_host"]), folder)
            start_attempt(folder, 1, placement)
        elif len(folder.attempts()) < request["attempt"] and status_of(folder).state in ("failed", "stopped"):
            resume_attempt(folder, len(folder.attempts()) + 1, Compute(**request["compute"]))
        folder.publish()
    finally:
        os.close(turn)
    return {}


def _sync(wire: Wire, folder: RunFolder, have: dict[str, list[int]], stop: dict | None) -> dict[str, Any]:
    if not folder.info.exists():
        return {"status": asdict(Status("failed", f"The run has been removed from {folder.path}."))}
    status = status_of(folder)  # before the files, so that the last events are not missed
    if stop and stop["new"] and not status.ended:
        stop_attempt(folder, stop["force"])
    elif stop and status.ended:
        slurm.wait_until_gone(folder.attempts()[-1])
    for pattern in _WHILE_RUNNING + _AT_THE_END * status.ended:
        for path in sorted(folder.path.glob(pattern)):
            name = str(path.relative_to(folder.path))
            theirs, stat = have.get(name, [0, 0]), path.stat()
            if path.is_file() and (stat.st_size > theirs[0] if grows(name) else stamp(stat) != theirs):
                wire.send_file(path, name, theirs[0] if grows(name) else 0)
    return {"status": asdict(status)}


def _remove(names: list[str], dry_run: bool) -> dict[str, Any]:
    folders = [folder for folder in map(_folder_named, names) if folder.path.exists()]
    check_removable(folders)
    removed = [] if dry_run else folders
    for folder in removed:
        folder.remove()
    return {"removed": [str(folder.path) for folder in removed]}


def _folder_named(name: str) -> RunFolder:
    check_name(name)
    return RunFolder(home() / "runs" / name)


def serve(wire: Wire) -> None:
    folder = None
    while True:
        request = wire.receive()
        if "file" in request and folder:
            wire.receive_file(request, folder.path / UPLOADS)
            continue
        if request["do"] == "remove":
            wire.send(**_remove(request["names"], request["dry_run"]))
            continue
        folder = _folder_named(request["name"])
        match request["do"]:
            case "check":
                wire.send(**_check(folder, request))
            case "checkpoints":
                wire.send(checkpoints=[(each.step, each.eval_loss) for each in whole_checkpoints(folder)])
            case "open":
                wire.send(**_open(folder))
            case "start":
                wire.send(**_start(folder, request))
            case "sync":
                wire.send(**_sync(wire, folder, request["have"], request["stop"]))


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as outgoing:
        os.dup2(2, 1)  # what libraries print must not mix with our replies
        outgoing.write(GREETING + f"{__version__}\n".encode())
        outgoing.flush()
        link = Wire(sys.stdin.buffer, outgoing)
        try:
            serve(link)
        except ConnectionError:
            os._exit(0)
        except Exception as error:
            link.send(failure=asdict(Failure.of(error)))
            while sys.stdin.buffer.read(1 << 20):  # an upload must end before its sender looks for this
                pass
