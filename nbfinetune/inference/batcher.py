"""Writes the completions of several requests at once, in a thread of its own."""

import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from nbfinetune.inference.choosing import Completion
from nbfinetune.inference.generator import Generator

_Waiting = tuple[Completion, Callable[[Exception], None]]


class Batcher:
    def __init__(self, generator: Generator, lock: AbstractContextManager) -> None:
        """It holds `lock` while it uses the model."""
        self._generator, self._lock = generator, lock
        self._queue = queue.SimpleQueue[_Waiting]()
        self._taken: list[_Waiting] = []
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, completion: Completion, on_error: Callable[[Exception], None]) -> None:
        self._queue.put((completion, on_error))

    def _arrivals(self) -> list[Completion]:
        new = [self._queue.get() for _ in range(self._queue.qsize())]
        self._taken = [each for each in self._taken if not each[0].ended] + new
        return [completion for completion, _ in new]

    def _work(self) -> None:
        while True:
            self._taken = [first := self._queue.get()]
            with self._lock:
                try:
                    self._generator.complete([first[0], *self._arrivals()], arrivals=self._arrivals)
                except Exception as error:
                    for _, on_error in self._taken:
                        on_error(error)
