"""The thread that writes a rank's pulse."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from nbfinetune.compat import collectives_entered
from nbfinetune.progress import Progress
from nbfinetune.recipe.pickles import with_cell_names
from nbfinetune.runs.folder import Attempt
from nbfinetune.runs.pulse import Patience, Pulse
from nbfinetune.secrets import redact

_FRAMES_SHOWN = 12


def _place() -> list[tuple[str, int, str, int]]:
    """Where the main thread is, outermost first. No frame is kept: that would keep its tensors."""
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return [(at.f_code.co_filename, line or 0, at.f_code.co_name, at.f_lasti) for at, line in frames][::-1]


def _beat(attempt: Attempt, rank: int, period: float, ended: threading.Event) -> None:
    before, still, beat, due, then = None, 0.0, 0, 0.0, time.monotonic()
    while not ended.is_set():
        place, collectives, now = _place(), collectives_entered(), time.monotonic()
        same = before == (before := (place, collectives, Progress.steps))
        # Time in which the whole machine slept does not count.
        still, then = still + min(now - then, 2 * period) if same else 0.0, now
        if now >= due:
            beat, due = beat + 1, now + period
            frames = [(file, line, name, None) for file, line, name, _ in place[-_FRAMES_SHOWN:]]
            stack = with_cell_names("".join(traceback.format_list(frames)))
            Pulse(beat, still, collectives, redact(stack.rstrip())).write(attempt.pulse(rank))
        # Once it seems to stand still, looking more often tells a hang from a slow loop.
        ended.wait(0.05 if same else min(period, 1))
    Pulse(beat, 0, 0, "", ended=True).write(attempt.pulse(rank))


@contextmanager
def pulse(attempt: Attempt, patience: Patience) -> Iterator[None]:
    rank, ended = int(os.environ.get("RANK", 0)), threading.Event()
    with attempt.stack(rank).open("w") as file:
        # For a call that holds the GIL, and so stops the thread too.
        faulthandler.register(signal.SIGUSR2, file, all_threads=False)
        thread = threading.Thread(target=_beat, args=(attempt, rank, patience.period, ended), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
