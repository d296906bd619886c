"""Ties a worker's life to the process that started it, and records the failure that ends it."""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nbfinetune.recipe.pickles import with_cell_names
from nbfinetune.runs.failure import Failure
from nbfinetune.secrets import redact_output
from nbfinetune.system import die_with_parent


def hold_on_to_parent() -> threading.Event:
    """Our input is a pipe from the parent: a byte sets the event returned, and its end ends us."""
    go = threading.Event()

    def listen() -> None:
        while os.read(0, 1):
            go.set()
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    # For a notebook's function that imports a module beside it. Last, so that it hides no library.
    sys.path.append(str(Path.cwd()))
    return go


def run_worker(work: Callable[[threading.Event], None], error_file: Path) -> NoReturn:
    """For the supervisor's children. `work` gets the event that the supervisor sets to let it go on."""
    die_with_parent()
    redact_output()
    # On import bitsandbytes says that it "failed to load" an optional CPU kernel, which no run needs.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    status = 0
    try:
        work(hold_on_to_parent())
    except BaseException as error:
        status = 1
        Failure.of(error).write(error_file)
        print(with_cell_names(traceback.format_exc()), file=sys.stderr)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        # Unloading torch takes seconds, and after a failure can wait for ever on another rank.
        os._exit(status)
