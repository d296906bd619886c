"""NBFINETUNE_HOME, which only its owner can read: it holds the data, as rows, tokens and weights."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

_ENTRIES = re.compile(r"runs|cache|hosts|locks|profiles|\.?mlflow(-artifacts|\.lock|\.db.*)")
_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def home() -> Path:
    return Path(os.environ.get("NBFINETUNE_HOME") or "~/nbfinetune").expanduser().absolute()


def private_folder(name: str) -> Path:
    """A folder at the top of the home. Both are made if need be."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    (home() / name).mkdir(mode=0o700, exist_ok=True)
    make_home_private()
    return home() / name


def make_home_private() -> None:
    """Takes other users' rights away from a home that exists, whoever made it."""
    for path in open_to_others():
        with suppress(OSError):  # a read-only disk, or one that has no permissions; `doctor` reports it
            if (facts := path.stat()).st_uid == os.getuid():
                path.chmod(stat.S_IMODE(facts.st_mode) & ~_FOR_OTHERS)


def open_to_others() -> list[Path]:
    """Of the home and what nbfinetune keeps at its top.

    A home that also serves other purposes, such as /tmp or /data, is not ours to close.
    """
    try:
        entries = list(home().iterdir())
    except OSError:
        return []
    ours = [path for path in entries if _ENTRIES.fullmatch(path.name)]
    return list(filter(_is_open, [home(), *ours] if ours and ours == entries else ours))


def _is_open(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except OSError:
        return False
    return bool(mode & _FOR_OTHERS) and not mode & stat.S_ISVTX  # a sticky folder is meant for all users
