"""How work in a child process shows that it goes on: to the kernel that called, and to the heartbeat."""

import json
import os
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
