"""python -m nbfinetune.launch.ssh.mirror RUN_FOLDER, holding the mirror's lock from its launcher.

Starts the run on its host and copies what it writes. It keeps no state that it cannot find again, so a
cut connection, or its own death, loses nothing.
"""

import shutil
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nbfinetune.errors import RunError
from nbfinetune.launch.ssh.connection import connect, reply
from nbfinetune.launch.ssh.uploads import function_for_host, with_uploads
from nbfinetune.launch.ssh.wire import Wire, grows
from nbfinetune.recipe.function import Function
from nbfinetune.runs.failure import Failure
from nbfinetune.runs.files import link_or_copy, read_json, write_json
from nbfinetune.runs.folder import UPLOADS, RunFolder
from nbfinetune.runs.status import Status

_LONGEST_PAUSE = 60  # between tries to connect: a login node may ban a client that knocks too often
_PATHS_IN = {
    "plan.json": ("model_name", "model_dir"),
    "output/adapter_config.json": ("base_model_name_or_path",),
}


class Mirror:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._asked = folder, folder.asked()
        self._state = read_json(folder.remote)
        self._incoming = folder.path / ".incoming"  # the result, until all of it is here
        self._stamps: dict[str, list[int]] = {}
        self._stop_sent: object = None
        self._pause = 1.0

    def run(self) -> None:
        host = self._asked.compute.host
        while self._goes_on():
            try:
                with connect(self._asked.compute) as wire:
                    if not self._state["started"]:
                        self._start(wire)
                    while self._goes_on():
                        self._sync(wire)
                        self._pause = 1.0
                        time.sleep(0 if self._status.ended else 1)
            except ConnectionError as error:
                self._try_again(f"No connection to {host}, trying again: {error}")
            except Exception as error:
                failure = Failure.of(error)
                if self._state["started"]:  # our trouble in following it is not the run's end
                    self._try_again(f"Cannot follow the run on {host}, trying again: {failure.error}")
                else:
                    self._save(
                        Status("failed", f"On {host}: {failure.error}", failure.traceback, failure.bad_input)
                    )

    def _try_again(self, detail: str) -> None:
        self._save(replace(self._status, detail=detail))
        self._stop_sent = None
        time.sleep(self._pause)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    @property
    def _status(self) -> Status:
        return Status(**self._state["status"])

    def _goes_on(self) -> bool:
        return self._folder.remote.exists() and not self._status.ended

    def _save(self, status: Status, **facts: Any) -> None:
        state = self._state | facts | {"status": asdict(status)}
        if state != self._state and self._folder.remote.exists():
            write_json(self._folder.remote, state)
        self._state = state

    def _ask(self, wire: Wire, do: str, **request: Any) -> dict[str, Any]:
        wire.send(do=do, name=self._state["name"], **request)
        return reply(wire)

    def _stop_request(self) -> dict | None:
        requests = (attempt.stop_request for attempt in self._folder.attempts()[self._state["attempt"] - 1 :])
        return next(filter(None, map(read_json, reversed(list(requests)))), None)

    def _start(self, wire: Wire) -> None:
        opened = self._ask(wire, "open")
        request: dict[str, Any] = {
            "compute": self._asked.compute.model_dump(mode="json", exclude_unset=True, exclude={"host"})
        }
        if not opened["attempts"]:
            if self._state["folder"]:
                raise RunError(f"The run has been removed from {self._state['folder']}.")
            if isinstance(self._asked, Function):
                files = [self._folder.code]
                request = {"function": function_for_host(self._asked), "code": str(files[0]).lstrip("/")}
            else:
                request["recipe"], files = with_uploads(self._asked, f"{opened['folder']}/{UPLOADS}")
                request["fork"] = read_json(self._folder.fork)
            self._save(Status("queued", detail=f"Sending {len(files)} file(s) to {self._asked.compute.host}"))
            for path in files:
                if self._stop_request():
                    return self._save(Status("stopped"))
                if opened["have"].get(name := str(path).lstrip("/")) != path.stat().st_size:
                    wire.send_file(path, name)
        self._ask(wire, "start", attempt=self._state["attempt"], **request)
        self._save(replace(self._status, detail=None), folder=opened["folder"], started=True)

    def _sync(self, wire: Wire) -> None:
        root, have = self._folder.path, dict(self._stamps)
        for path in (*root.glob("slurm-*.log"), *root.glob("attempts/*/*")):
            if grows(name := str(path.relative_to(root))):
                have[name] = [path.stat().st_size]
        # Sent again only when something has changed, as each one is a question to Slurm.
        stop = self._stop_request()
        occasion = (stop, self._status.state, len(self._folder.attempts()))
        message = self._ask(
            wire, "sync", have=have, stop=stop and stop | {"new": occasion != self._stop_sent}
        )
        self._stop_sent = occasion
        while "file" in message:
            self._take(wire, message)
            message = reply(wire)
        status = Status(**message["status"])
        if status.ended:
            if self._folder.sources.exists() and any((data := self._incoming / "data").glob("*")):
                link_or_copy(self._folder.sources, data / self._folder.sources.name)
            for result in (each for each in self._incoming.glob("*") if any(each.glob("*"))):
                shutil.rmtree(root / result.name, ignore_errors=True)
                result.rename(root / result.name)
            shutil.rmtree(self._incoming, ignore_errors=True)
        if status.error:
            status = replace(
                status, error=status.error.replace(f"resume {self._state['name']}", f"resume {root.name}")
            )
        self._save(status)

    def _take(self, wire: Wire, header: dict[str, Any]) -> None:
        name, root = header["file"], self._folder.path
        if grows(name) or (name.startswith("attempts/") and name.endswith("/start.json")):
            wire.receive_file(header, root, grows(name))
        elif name == "plan.json" or name.startswith(("output/", "base/", "teacher/", "data/", "results/")):
            path = wire.receive_file(header, self._incoming)
            if name in _PATHS_IN and not isinstance(self._asked, Function):
                fields = read_json(path)
                write_json(path, fields | {key: self._here(fields[key]) for key in _PATHS_IN[name]})
            if name in ("plan.json", "data/sources.arrow"):  # views need them while it trains
                (root / name).parent.mkdir(exist_ok=True)
                path.replace(root / name)
        else:
            raise RunError(f"It sent a file that was not asked for: {name!r}.")
        self._stamps[name] = header["stamp"]

    def _here(self, path: str) -> str:
        """A path on the host, as this machine has it, so that merge and chat work here."""
        there = self._state["folder"]
        if not path.startswith(there):
            return path.rpartition(f"/{UPLOADS}")[2]  # an earlier run's upload, or not an upload at all
        inside = path.removeprefix(there)
        return (
            inside.removeprefix(f"/{UPLOADS}")
            if inside.startswith(f"/{UPLOADS}")
            else f"{self._folder.path}{inside}"
        )


if __name__ == "__main__":
    Mirror(RunFolder(Path(sys.argv[1]))).run()
