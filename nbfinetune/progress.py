"""How work in a child process shows that it goes on: to the kernel that called, and to the heartbeat."""

import json
import math
import os
import time
from typing import Any, ClassVar

REPLY_FD = "NBFINETUNE_REPLY_FD"


class Progress:
    steps: ClassVar[int] = 0
    """Counted up at each step, for a rank that spends nearly all of a step at one instruction."""


def reply(**message: Any) -> None:
    if descriptor := os.environ.get(REPLY_FD):
        with open(int(descriptor), "w", closefd=False) as pipe:
            print(json.dumps(message, default=str), file=pipe)


def progress(text: str) -> None:
    """Tells the caller what is going on. Does nothing where nobody called."""
    reply(progress=text)


class Occasional:
    """Passes on at most one text every 15 seconds."""

    def __init__(self) -> None:
        self._said = -math.inf

    def __call__(self, text: str) -> None:
        if time.monotonic() - self._said > 15:
            self.now(text)

    def now(self, text: str) -> None:
        self._said = time.monotonic()
        progress(text)
