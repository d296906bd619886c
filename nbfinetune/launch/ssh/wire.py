"""What the two ends of the ssh connection say: lines of JSON, some followed by a file's bytes."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nbfinetune.errors import RunError

GREETING = b"nbfinetune ready "  # and the version. What comes before it is a login script's chatter.
_CHUNK = 1 << 20


class Wire:
    """Raises ConnectionError when the other end has gone."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def send(self, **message: Any) -> None:
        self._outgoing.write(json.dumps(message).encode() + b"\n")
        self._outgoing.flush()

    def receive(self) -> dict[str, Any]:
        if not (line := self._incoming.readline()).endswith(b"\n"):
            raise ConnectionError
        return json.loads(line)

    def send_file(self, path: Path, name: str, offset: int = 0) -> None:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            left = max(stat.st_size - offset, 0)
            self.send(file=name, offset=offset, size=left, stamp=stamp(stat))
            file.seek(offset)
            while left:
                if not (chunk := file.read(min(left, _CHUNK))):
                    raise ConnectionError(f"{name} shrank while it was being sent")
                self._outgoing.write(chunk)
                left -= len(chunk)
        self._outgoing.flush()

    def receive_file(self, header: dict[str, Any], root: Path, growing: bool = False) -> Path:
        """A growing file keeps what arrived before a cut. Any other appears whole, or not at all."""
        name = PurePosixPath(header["file"])
        if name.is_absolute() or ".." in name.parts:
            raise RunError(f"The other end sent a file outside the run's folder: {header['file']!r}.")
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        target, left = path if growing else path.with_name(f".{path.name}.partial"), header["size"]
        with target.open("ab" if growing else "wb") as file:
            while left:
                if not (chunk := self._incoming.read(min(left, _CHUNK))):
                    raise ConnectionError
                file.write(chunk)
                left -= len(chunk)
        return target.replace(path)


def stamp(stat: os.stat_result) -> list[int]:
    return [stat.st_size, stat.st_mtime_ns]


def grows(name: str) -> bool:
    """Whether a file of a run is only ever appended to."""
    return name.endswith((".jsonl", ".log")) and name.startswith(("attempts/", "slurm-"))
