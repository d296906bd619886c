"""Lets several arms of a benchmark load and compile at once, and gives each the machine for its timed steps.

Each works in a folder of its own, by which its processes are known: a run's ranks are not our children.
"""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class Ran(NamedTuple):
    began: float
    pauses: list[tuple[float, float]]
    host_gib: float
    """The most that any one of its processes had."""

    def seconds_until(self, end: float) -> float:
        return round(end - self.began - sum(stop - start for start, stop in self.pauses if stop < end), 1)


def _working_in(folders: list[Path]) -> list[psutil.Process]:
    return [each for each in psutil.process_iter(["cwd"]) if Path(each.info["cwd"] or "") in folders]


class Crowd:
    def __init__(self, gib: float) -> None:
        """Commands run together while they fit in `gib` of GPU memory. One always may."""
        self._gib, self._taken = gib, dict[Path, float]()
        self._room, self._alone, self._pauses = threading.Condition(), threading.Lock(), list[tuple]()

    def run(
        self,
        command: list,
        folder: Path,
        env: dict[str, str],
        gib: float,
        is_timed: Callable[[], bool] = bool,
    ) -> Ran:
        """The others are suspended for as long as `is_timed`."""
        peak, log = 0, folder / "log"
        with self._admitted(folder, gib), log.open("w") as output:
            with self._alone:
                began, earlier = time.time(), len(self._pauses)
                process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
            while process.poll() is None:
                if self._gib and is_timed():
                    with self._others_suspended(folder):
                        while is_timed() and process.poll() is None:
                            time.sleep(0.05)
                for each in () if self._gib else _working_in([folder]):
                    with contextlib.suppress(psutil.Error):
                        peak = max(peak, each.memory_info().rss)
                time.sleep(0.05 if self._gib else 0.25)
            pauses = [(start, stop) for owner, start, stop in self._pauses[earlier:] if owner != folder]
        if process.returncode:
            raise RuntimeError(log.read_text()[-3000:])
        return Ran(began, pauses, peak / 2**30)

    @contextlib.contextmanager
    def _admitted(self, folder: Path, gib: float) -> Iterator[None]:
        with self._room:
            self._room.wait_for(lambda: not self._taken or sum(self._taken.values()) + gib <= self._gib)
            self._taken[folder] = gib
        try:
            yield
        finally:
            with self._room:
                del self._taken[folder]
                self._room.notify_all()

    @contextlib.contextmanager
    def _others_suspended(self, folder: Path) -> Iterator[None]:
        with self._alone:
            began, others = time.time(), _working_in([each for each in list(self._taken) if each != folder])
            try:
                for each in others:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.suspend()
                yield
            finally:
                for each in others:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.resume()
                self._pauses.append((folder, began, time.time()))
