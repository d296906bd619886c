"""Tells when the disk is full, and keeps back enough of it to record that."""

import errno
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.runs.failure import Failure

_PROBE_BYTES, _RESERVE_BYTES = 2**19, 2**17
_SAYS_FULL = re.compile(r"No space left on device|Disk quota exceeded")


def existing(path: Path) -> Path:
    """The path, or the nearest folder above it that is there."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(existing(path)).free


def is_full(folder: Path) -> bool:
    """By writing, since free space says nothing of a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            if file.write(os.urandom(_PROBE_BYTES)) < _PROBE_BYTES:
                return True
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False


def check_room(folder: Path) -> None:
    if is_full(folder):
        raise InputError(
            f"The disk under {folder} is full, or your quota is. Free some space (`nbfinetune rm` removes a "
            "run), or set NBFINETUNE_HOME to a folder on another disk."
        )


def reserve(path: Path) -> None:
    with suppress(OSError):
        path.write_bytes(os.urandom(_RESERVE_BYTES))  # random, or a file system would compress it away


def blaming_the_disk(failure: Failure | None, folder: Path) -> Failure | None:
    """torch words a full disk as `unexpected pos`, and a rank may have had no room to say anything."""
    resume = f"Free some space; then `nbfinetune resume {folder.name}` goes on from the last checkpoint."
    if is_full(folder):
        return Failure(f"The disk under {folder} is full, or your quota is. {resume}")
    if failure and _SAYS_FULL.search(failure.error):
        places = f"under {folder}, in the hub's cache (HF_HOME) or in TMPDIR"
        return replace(failure, error=f"A disk is full: {places}. {resume} {failure.error}")
    return failure
