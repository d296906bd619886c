"""The child's end of `nbfinetune.launch.child.call`: one request in, lines of JSON out."""

import json
import os
import sys
from dataclasses import asdict
from importlib import import_module
from typing import Any

from nbfinetune.runs.failure import Failure
from nbfinetune.worker.compat import hide_deepspeed
from nbfinetune.worker.lifeline import hold_on_to_parent

_REPLY_FD = "NBFINETUNE_REPLY_FD"


def _send(**message: Any) -> None:
    if descriptor := os.environ.get(_REPLY_FD):
        with open(int(descriptor), "w", closefd=False) as pipe:
            print(json.dumps(message, default=str), file=pipe)


def progress(text: str) -> None:
    """Tells the caller what is going on. Does nothing where nobody called."""
    _send(progress=text)


def main() -> None:
    request = json.loads(sys.stdin.readline())
    os.environ[_REPLY_FD] = str(os.dup(1))
    os.dup2(2, 1)  # what libraries print must not mix with our replies
    hold_on_to_parent()
    hide_deepspeed()
    try:
        module, _, name = request["function"].partition(":")
        _send(result=getattr(import_module(module), name)(**request["arguments"]))
    except Exception as error:
        _send(failure=asdict(Failure.of(error)))
    os._exit(0)


if __name__ == "__main__":
    main()
