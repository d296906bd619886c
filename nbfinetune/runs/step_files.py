"""Files with a line of JSON for each step, of which every attempt has its own: rollouts, and rows' losses."""

import json
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nbfinetune.runs.events import parse_lines

Line = dict[str, Any]


def append_line(path: Path, step: int, **fields: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, **fields}) + "\n")


def _written(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and path.stat().st_size]


def line_at(paths: Iterable[Path], step: int) -> Line | None:
    """From the latest of the attempts' files that has this step."""
    for path in reversed(_written(paths)):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            # Inside a text the quotes would be escaped.
            if (start := whole.rfind(b'{"step": %d, ' % step)) >= 0:
                for line in parse_lines(whole[start : whole.find(b"\n", start) + 1]):
                    return line
    return None


def all_lines(paths: Iterable[Path]) -> list[Line]:
    """In order. An attempt replaces what earlier ones made from its first step on."""
    found: list[Line] = []
    for path in _written(paths):
        whole = path.read_bytes()
        if own := parse_lines(whole[: whole.rfind(b"\n") + 1]):
            found = [line for line in found if line["step"] < own[0]["step"]] + own
    return found
