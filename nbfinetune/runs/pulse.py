"""What each rank keeps saying of itself, so that a hang can be pinned on one of them."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from nbfinetune.recipe import Recipe
from nbfinetune.recipe.function import Function

_DEFAULT_TIMEOUT = 1800.0  # Transformers' own


@dataclass(frozen=True)
class Patience:
    """In seconds without progress."""

    timeout: float
    ends_run: bool
    """The user's own code keeps its own timeouts."""

    @classmethod
    def of(cls, asked: Recipe | Function) -> Self:
        if isinstance(asked, Function):
            return cls(_DEFAULT_TIMEOUT, ends_run=False)
        given = asked.train.passed_through.get("ddp_timeout")
        return cls(given if isinstance(given, int | float) and given > 0 else _DEFAULT_TIMEOUT, ends_run=True)

    @property
    def warning(self) -> float:
        return min(60, self.timeout / 2)

    @property
    def period(self) -> float:
        """Between two pulses."""
        return self.warning / 12


@dataclass(frozen=True)
class Pulse:
    beat: int
    """Counts up while the rank's Python can run at all."""
    still: float
    """For how long its main thread has been at one instruction."""
    collectives: int
    """How many it has entered. The rank that the others wait for has entered fewer."""
    stack: str
    ended: bool = False

    def write(self, path: Path) -> None:
        # Not through write_json: this is not worth a wait for the disk, nor a failure.
        with suppress(OSError):
            draft = path.with_name(f".{path.name}")
            draft.write_text(json.dumps(asdict(self)))
            draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError):
            return None
