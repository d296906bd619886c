"""Finds and lists runs for the routes. A name never leads out of the runs folder."""

import os
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.home import home, make_home_private
from nbfinetune.runs.summary import summary_of
from nbfinetune.runs.sweeps import members


class NoSuchRun(InputError):
    pass


def _is_plain_entry(name: str) -> bool:
    path = home() / "runs" / name
    try:
        return Path(name).name == name and name not in ("", "..") and path.is_dir() and not path.is_symlink()
    except OSError:  # too long to be a name
        return False


def _run_named(name: str) -> RunFolder:
    # By its whole path: `find` would also take a bare name for a folder beside the server.
    if _is_plain_entry(name) and (folder := RunFolder.find(home() / "runs" / name)):
        return folder
    raise NoSuchRun(f"There is no run named {name!r} in {home()}.")


def runs_meant(kind: str, names: Sequence[str], created: Container[float] | None) -> list[RunFolder]:
    """Those of a view's runs that are left. A saved notebook may also name a run of another machine."""
    folders = _sweep_named(names[0]) if kind == "sweeps" else []
    for name in names if kind != "sweeps" else []:
        with suppress(NoSuchRun):
            folders.append(_run_named(name))
    if left := [folder for folder in folders if created is None or folder.created() in created]:
        return left
    raise NoSuchRun(f"{', '.join(names)} has been deleted, or is not a run of this server.")


def _sweep_named(name: str) -> list[RunFolder]:
    folders = members(home() / "runs", name).values() if "\0" not in name and len(name) < 200 else []
    if found := [_run_named(folder.name) for folder in folders]:
        return found
    raise NoSuchRun(f"There is no sweep named {name!r} in {home()}.")


class Listing:
    """Remembers the runs that have ended, so that listing them again costs one look at each."""

    def __init__(self) -> None:
        self._ended: dict[str, tuple[tuple[int, int], dict[str, Any]]] = {}

    def runs(self) -> list[dict[str, Any]]:
        """Newest first."""
        make_home_private()
        try:
            with os.scandir(home() / "runs") as entries:
                paths = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        except FileNotFoundError:
            return []
        self._ended = {path: self._ended[path] for path in paths if path in self._ended}
        return sorted(filter(None, map(self._summary, paths)), key=lambda run: -run["created"])

    def _summary(self, path: str) -> dict[str, Any] | None:
        folder = RunFolder(Path(path))
        try:
            # A resume makes a folder under attempts/, and a mirror replaces a file beside it.
            stamp = folder.path.stat().st_mtime_ns, (folder.path / "attempts").stat().st_mtime_ns
            if (known := self._ended.get(path)) and known[0] == stamp:
                return known[1]
            summary = summary_of(folder)
        except (OSError, ValueError, TypeError, KeyError):
            return None  # it is being made or removed, or is no run; the others must still be listed
        # A failure that was only inferred, from a lock or from Slurm, may yet be recorded otherwise.
        recorded = summary["status"] == "failed" and any(
            last.exit.exists() for last in folder.attempts()[-1:]
        )
        if (recorded or summary["status"] in ("finished", "stopped")) and summary["label"] != "deleting":
            self._ended[path] = stamp, summary
        return summary
