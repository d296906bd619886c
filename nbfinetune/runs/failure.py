"""The file in which a process says why it failed."""

import re
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from nbfinetune.errors import InputError, NbfinetuneError, RunError
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.secrets import redact


def log_tail(path: Path, lines: int | None = None, size: int = 3000) -> str:
    """The end of a log, with no secrets; empty if there is no log."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(path.stat().st_size - size, 0))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
    text = redact(re.sub(r"^\S*", "", text) if start else text)  # half a secret would not be recognised
    return "\n".join(text.strip().splitlines()[-(lines or 0) :])


@dataclass(frozen=True)
class Failure:
    error: str
    traceback: str | None = None
    bad_input: bool = False
    time: float = 0.0

    @classmethod
    def of(cls, error: BaseException) -> Self:
        from nbfinetune.recipe.pickles import with_cell_names

        if isinstance(error, NbfinetuneError):
            return cls(redact(str(error)), None, isinstance(error, InputError), time.time())
        stack = with_cell_names("".join(traceback.format_exception(error)))
        return cls(redact(f"{type(error).__name__}: {error}"), redact(stack), False, time.time())

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        fields = read_json(path)
        return cls(**fields) if fields else None

    def exception(self) -> NbfinetuneError:
        if self.bad_input:
            return InputError(self.error)
        return RunError(f"{self.error}\n\n{self.traceback}" if self.traceback else self.error)
