"""The child's end of `nbfinetune.launch.child.call`: one request in, lines of JSON out."""

import json
import os
import sys
from dataclasses import asdict
from importlib import import_module

from nbfinetune.compat import hide_deepspeed
from nbfinetune.process.lifeline import hold_on_to_parent
from nbfinetune.progress import REPLY_FD, reply
from nbfinetune.runs.failure import Failure


def main() -> None:
    request = json.loads(sys.stdin.readline())
    os.environ[REPLY_FD] = str(os.dup(1))
    os.dup2(2, 1)  # what libraries print must not mix with our replies
    hold_on_to_parent()
    hide_deepspeed()
    try:
        module, _, name = request["function"].partition(":")
        reply(result=getattr(import_module(module), name)(**request["arguments"]))
    except Exception as error:
        reply(failure=asdict(Failure.of(error)))
    os._exit(0)


if __name__ == "__main__":
    main()
