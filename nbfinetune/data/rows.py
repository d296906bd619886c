"""A row as it was read, the limits on it, and the tally of what was noticed on the way."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16_000_000  # about four million tokens
MAX_NESTING = 64
IMAGE_MARKS = "".join(map(chr, range(0xFDD0, 0xFDF0)))  # Unicode's noncharacters, which no text has
IMAGE_MARK = re.compile(f"([{IMAGE_MARKS}])")

TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep. Flatten it"


class BadRow(Exception):
    """A row that cannot be used. The message gives cause and fix; whoever catches it adds the place."""

    @property
    def sentence(self) -> str:
        return str(self) if str(self).endswith((".", "?")) else f"{self}."


class LeftOut(BadRow):
    """A row that is no example, such as a blank line. It is counted, and never stops a run.

    The message has `{rows}` in it.
    """


class Row(NamedTuple):
    origin: str
    """Such as `chats.jsonl, line`: all of the row's place but its number."""
    number: int
    value: Any
    """Usually a dict of columns. A BadRow if the row could not be read, or is left out."""
    images: tuple[Any, ...] = ()
    """Paths, addresses or bytes. In the row's texts, `IMAGE_MARKS[n]` stands for image n."""
    image_column: str | None = None

    @property
    def place(self) -> str:
        return f"{self.origin} {self.number}"


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def listed(names: Iterable[str], most: int = 10) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:80] for name in names[:most]) + more


def how_to_ignore(name: str) -> str:
    return f"set `data.ignore: [{name}]`"


def rows_text(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


class Notes:
    """What happened to the data. A note about rows is given once, with their number and the first's place.

    A warning is only for a loss that follows from the user's own choice, such as `max_length`.
    """

    def __init__(self) -> None:
        self.row: Row | None = None
        """The row in hand."""
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._last: dict[str, Row | None] = {}
        self._warnings: set[str] = set()

    def say(self, message: str, warning: bool = False) -> None:
        self._counts.setdefault(message, 0)
        if warning:
            self._warnings.add(message)

    def count(self, message: str, warning: bool = False) -> None:
        """Counts the row in hand under a message that has `{rows}` in it."""
        if message not in self._last or self._last[message] is not self.row:
            self.say(message, warning)
            self._counts[message] += 1
            self._last[message] = self.row
            self._first.setdefault(message, self.row.place if self.row else "")

    def messages(self, warnings: bool) -> list[str]:
        """The warnings, or else the plain notes."""
        return [
            f"{message.replace('{rows}', rows_text(count), 1)} First: {self._first[message]}."
            if count
            else message
            for message, count in self._counts.items()
            if (message in self._warnings) == warnings
        ]
