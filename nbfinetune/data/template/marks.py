"""Finds where a template puts each text, by rendering the conversation again with marks around them.

Searching for the text would go wrong when an answer repeats the prompt or names a role. A mark is a run of
digits, which comes through trimming, JSON escaping and changes of case unharmed.
"""

import re
import string
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from nbfinetune.data.formats.messages import Turn
from nbfinetune.data.rows import IMAGE_MARK, IMAGE_MARKS

_NONCE = "9041726358120473"
_MARK = re.compile(rf"{_NONCE}(\d{{6}})")
_AROUND = string.whitespace + IMAGE_MARKS
_THINK = re.compile(r"(</?think>)")


def mark(number: int) -> str:
    return f"{_NONCE}{number:06d}"


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


class Piece(NamedTuple):
    """A text of the conversation. Piece n lies between the marks 2n and 2n + 1."""

    turn: int
    kind: str
    """A role, `reasoning` or `call`."""
    text: str


class Marked:
    def __init__(self, turns: list[Turn]) -> None:
        self.pieces: list[Piece] = []
        self._numbers: dict[tuple[str, str], int] = {}
        self._repeats: Counter[int] = Counter()
        self.turns = [self._mark_turn(index, turn) for index, turn in enumerate(turns)]

    def _wrap(self, text: str, index: int, kind: str, even_if_empty: bool = False) -> str:
        core, lead = text.strip(), len(text) - len(text.lstrip())
        if IMAGE_MARK.search(text):  # a template may look at which kind of part comes first
            core, lead = text.strip(_AROUND), len(text) - len(text.lstrip(_AROUND))
        if not (core or even_if_empty):
            return text
        number = len(self.pieces)
        if kind == "user":  # a template may compare turns, so equal ones must stay equal
            number = self._numbers.setdefault((kind, core), number)
        if number == len(self.pieces):
            self.pieces.append(Piece(index, kind, core))
        else:
            self._repeats[number] += 1
        wrapped = f"{_NONCE}{2 * number:06d}{core}{_NONCE}{2 * number + 1:06d}"
        if len(core) == len(text):
            return wrapped
        # The marks go inside the spaces, which templates trim.
        return text[:lead] + wrapped + text[lead + len(core) :]

    def _mark_turn(self, index: int, turn: Turn) -> Turn:
        if turn.role != "assistant":
            content = self._wrap(turn.content, index, turn.role, even_if_empty=turn.role == "tool")
            return Turn(turn.role, content, name=turn.name, call_id=turn.call_id)
        reasoning = self._wrap(turn.reasoning, index, "reasoning")
        thought, tag, answer = turn.content.rpartition("</think>")
        if tag:  # templates cut an answer at these tags
            parts = _THINK.split(thought)
            parts[::2] = [self._wrap(part, index, "reasoning") for part in parts[::2]]
            thought = "".join(parts)
        content = thought + tag + self._wrap(answer, index, "assistant", even_if_empty=not turn.calls)
        calls = [replace(call, name=self._wrap(call.name, index, "call")) for call in turn.calls]
        return Turn("assistant", content, reasoning, calls, turn.trained, turn.name)

    def find(self, rendered: str) -> tuple[str, list[tuple[int, int]]]:
        """The text without marks, and each mark's place in it with its number."""
        parts = _MARK.split(rendered)
        found, place = [], 0
        for text, number in zip(parts[::2], parts[1::2], strict=False):
            place += len(text)
            found.append((place, int(number)))
        return "".join(parts[::2]), found

    def lost(self, found: list[tuple[int, int]]) -> list[Piece]:
        numbers = [number for _, number in found]
        if not self._repeats and numbers == list(range(2 * len(self.pieces))):
            return []
        seen = Counter(numbers)
        return [
            piece
            for number, piece in enumerate(self.pieces)
            if min(seen[2 * number], seen[2 * number + 1]) <= self._repeats[number]
        ]
