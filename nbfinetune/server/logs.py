"""A run's logs, a piece at a time."""

import re
from pathlib import Path
from typing import Any

from nbfinetune.runs.folder import RunFolder
from nbfinetune.secrets import redact

_MOST_BYTES = 200_000
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _in_order(path: Path) -> list[Any]:
    """Ranks first, and rank 2 before rank 10."""
    parts = [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", path.stem)]
    return [not path.stem.startswith("rank-"), parts]


def _logs(folder: RunFolder) -> dict[str, Path]:
    found = {}
    for age, attempt in enumerate(reversed(folder.attempts())):
        for path in sorted(attempt.path.glob("*.log"), key=_in_order):
            found[f"{path.stem} (attempt {attempt.number})" if age else path.stem] = path
    found |= {path.stem: path for path in sorted(folder.path.glob("*.log"), key=_in_order)}
    # A folder from someone else can hold a link to any of our files.
    inside = folder.path.resolve()
    return {
        name: path for name, path in found.items() if path.resolve().is_relative_to(inside) and path.is_file()
    }


def read_log(folder: RunFolder, name: str, cursor: str) -> dict[str, Any]:
    """What the log has gained since `cursor`; or its end, with `replace`. With no `name`, the first log."""
    logs = _logs(folder)
    name = name if name in logs else next(iter(logs), "")
    if not name:
        return {"logs": [], "log": "", "cursor": "", "text": "", "replace": True}
    place, size = str(logs[name].relative_to(folder.path)), logs[name].stat().st_size
    read_from, _, offset = cursor.rpartition(":")
    goes_on = read_from == place and offset.isdecimal() and 0 <= size - int(offset) <= _MOST_BYTES
    start = int(offset) if goes_on else max(size - _MOST_BYTES, 0)
    with logs[name].open("rb") as file:
        file.seek(start)
        block = file.read(_MOST_BYTES)
    # Whole lines only, or a secret could be cut in two and pass unseen.
    end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
    first = block.find(b"\n") + 1 if start and not goes_on else 0
    text = _TERMINAL_CODES.sub("", redact(block[first:end].decode(errors="replace")))
    if first:
        text = f"[The start is left out: `nbfinetune logs` prints all.]\n{text}"
    answer = {"logs": list(logs), "log": name, "cursor": f"{place}:{start + end}", "replace": not goes_on}
    return answer | {"text": re.sub(r"\r\n?", "\n", text)}
