"""Deals calls to reward workers, and replaces a worker that runs out of time.

Python's own pools can neither end one call nor keep an environment's calls in one process.
"""

import contextlib
import subprocess
import sys
import time
import weakref
from collections import deque
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import psutil

from nbfinetune.errors import InputError
from nbfinetune.progress import Progress
from nbfinetune.recipe import Recipe


class Call(NamedTuple):
    group: int
    request: tuple[Any, ...]
    """The arguments of `Worker.run`."""


class _Process:
    def __init__(self, functions: tuple[Any, ...]) -> None:
        self.connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", "nbfinetune.process.rewards", str(theirs.fileno())]
        with theirs:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self.kill = weakref.finalize(self, _kill, process, self.connection)
        self.connection.send(functions)
        self._rewards: list[tuple[str, bool]] | None = None

    def rewards(self) -> list[tuple[str, bool]]:
        """Waits until the functions are loaded, which is no part of a call's time."""
        if self._rewards is None:
            try:
                self._rewards = _unless_error(self.connection.recv())
            except (EOFError, OSError):
                raise InputError(
                    "The process for the reward functions ended as it loaded them. See the log."
                ) from None
        return self._rewards or []


def _kill(process: subprocess.Popen, connection: Connection) -> None:
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    process.wait()
    connection.close()


def _unless_error(reply: Any) -> Any:
    if isinstance(reply, InputError):
        raise reply
    return reply


class Pool:
    def __init__(self, recipe: Recipe, size: int, timeout: float) -> None:
        """For a frozen recipe."""
        self._functions, self._timeout = (recipe.reward, recipe.tools, recipe.environment_factory), timeout
        self._pinned = bool(recipe.environment_factory)
        self._workers = [_Process(self._functions) for _ in range(size if any(self._functions) else 0)]

    def rewards(self) -> list[tuple[str, bool]]:
        """As `Worker.describe`."""
        return self._workers[0].rewards() if self._workers else []

    def map(self, calls: list[Call]) -> list[Any]:
        """Each call's result, or None if it ran out of time or its worker died.

        With environments, a group's calls run in order, in the one worker that has them.
        """
        results: list[Any] = [None] * len(calls)
        queues = (
            [deque[int]() for _ in self._workers] if self._pinned else [deque[int]()] * len(self._workers)
        )
        for place, call in enumerate(calls):
            queues[call.group % len(queues)].append(place)
        running: dict[int, tuple[int, float]] = {}  # by worker: its call, and its deadline
        while running or any(queues):
            for number, worker in enumerate(self._workers):
                if number not in running and queues[number]:
                    worker.rewards()
                    with contextlib.suppress(OSError):  # if it has died, the read below says so
                        worker.connection.send(calls[(place := queues[number].popleft())].request)
                    running[number] = place, time.monotonic() + self._timeout
            ready = wait([self._workers[number].connection for number in running], 0.1)
            Progress.steps += 1  # this wait has its own limit
            for number, (place, deadline) in list(running.items()):
                if (connection := self._workers[number].connection) in ready:
                    del running[number]
                    try:
                        results[place] = _unless_error(connection.recv())
                    except (EOFError, OSError):
                        self._replace(number)
                elif time.monotonic() > deadline:
                    del running[number]
                    self._replace(number)
        return results

    def _replace(self, number: int) -> None:
        self._workers[number].kill()
        self._workers[number] = _Process(self._functions)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
