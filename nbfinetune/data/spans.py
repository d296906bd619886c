"""Renders a conversation and finds the characters that the assistant wrote.

A turn starts where the template's generation prompt stops agreeing with the text, since from there on the
model is on its own. It ends with the token that the template puts after an answer.
"""

import json
from typing import Any, NamedTuple

from nbfinetune.data.dialect import Dialect, Rejected
from nbfinetune.data.marks import Marked, Piece, mark, unmarked
from nbfinetune.data.messages import Turn
from nbfinetune.data.rows import BadRow
from nbfinetune.data.skeletons import Shape, Skeletons

_LOSSES = {
    "system": "the system prompt",
    "user": "a user turn",
    "assistant": "the text of an assistant turn",
    "tool": "a tool's result",
    "call": "a tool call",
}


class Lost(BadRow):
    """The template renders without an error, but leaves something out."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the chat template would drop {what}")


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    dropped_reasoning: list[Piece]
    rewritten: bool
    """Whether the template changed the inside of a text."""


class SpanFinder:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._header_lengths: dict[tuple[str, str], int] = {}
        self._skeletons = Skeletons()

    def render(self, turns: list[Turn], tools: list[dict[str, Any]]) -> Rendered:
        shape = None if tools else Shape.of(turns)
        if shape and self._skeletons.knows(shape):
            (text,) = self.dialect.render([turns])
            if (spans := self._skeletons.spans(shape, text)) is not None:
                return Rendered(text, spans, [], False)
        rendered, found = self._by_marks(turns, tools)
        if shape and not rendered.rewritten and all(n == number for n, (_, number) in enumerate(found)):
            self._skeletons.learn(shape, rendered.text, [at for at, _ in found], rendered.spans)
        return rendered

    def _by_marks(
        self, turns: list[Turn], tools: list[dict[str, Any]]
    ) -> tuple[Rendered, list[tuple[int, int]]]:
        marked = Marked(turns)
        text, with_marks = self.dialect.render([turns, marked.turns], tools)
        bare, found = marked.find(with_marks)
        lost = marked.lost(found)
        if kinds := dict.fromkeys(piece.kind for piece in lost if piece.kind != "reasoning"):
            raise Lost(" and ".join(_LOSSES[kind] for kind in kinds))
        if any(tool["function"]["name"] not in text for tool in tools) or (
            tools and self._ignores(turns, text)
        ):
            raise Lost("the definitions of the tools")
        if bare != text:
            raise BadRow("the chat template treats this row's text specially, so its turns cannot be found")

        pieces = marked.pieces
        found = _without_echoes(found, pieces)
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        rewritten = False
        for place, (at, number) in enumerate(found):
            piece = pieces[number // 2]
            if piece.kind in ("assistant", "reasoning", "call"):
                first.setdefault(piece.turn, place)
                last[piece.turn] = place
            if number % 2 == 0 and piece.kind != "tool" and not text.startswith(piece.text, at):
                rewritten = True

        spans: list[tuple[int, int]] = []
        for index, place in first.items():
            if not turns[index].trained:
                continue
            before, anchor = found[place - 1] if place else (0, None)
            start = before + self._header_length(text[before : found[place][0]], marked, index, anchor, tools)
            after = found[last[index]][0]
            limit = found[last[index] + 1][0] if last[index] + 1 < len(found) else len(text)
            end = after + self._ending_length(text[after:limit], turns[index], limit == len(text))
            _check_arguments(turns[index], text[start:end])
            spans.append((max(start, spans[-1][1]) if spans else start, end))
        return Rendered(text, spans, lost, rewritten), found

    def _ignores(self, turns: list[Turn], text: str) -> bool:
        try:
            return self.dialect.render([turns])[0] == text
        except Rejected:
            return False

    def _header_length(
        self, glue: str, marked: Marked, index: int, anchor: int | None, tools: list[dict[str, Any]]
    ) -> int:
        """How much of the template's text before an answer is still prompt."""
        key = (glue, marked.turns[index - 1].role if index else "")
        if (known := self._header_lengths.get(key)) is not None:
            return known
        header, length = self.dialect.header, 0
        try:
            (prompt,) = self.dialect.render([marked.turns[:index]], tools, prompt=True) if index else ("",)
            tail = prompt if anchor is None else prompt.rpartition(mark(anchor))[2]
            length = len(self.dialect.common(glue, unmarked(tail)))
        except Rejected:
            pass
        # Where the prompt cannot be rendered alone, or differs early on, the header still shows its end.
        if header and header in glue:
            length = max(length, glue.rindex(header) + len(header))
        elif not length and glue.strip() and marked.turns[index - 1].role != "user":
            length = len(glue)
        if len(self._header_lengths) < 10_000 and len(glue) < 2_000:
            self._header_lengths[key] = length
        return length

    def _ending_length(self, glue: str, turn: Turn, is_last: bool) -> int:
        """How much of the template's text after an answer's last mark is still the assistant's."""
        dialect = self.dialect
        endings = (dialect.last_ending, dialect.earlier_ending)
        if turn.calls:
            # The glue holds the arguments, in which anything may have been typed: search from the end.
            tokens = [dialect.call_ending, *(dialect.units(ending)[-1] for ending in endings if ending)]
            if ends := [glue.rindex(token) + len(token) for token in tokens if token and token in glue]:
                return max(ends)
            if is_last:
                return len(glue.rstrip())
            raise BadRow("the chat template puts no token after a tool call, so the turn has no clear end")
        for ending in endings if is_last else endings[::-1]:
            if ending and (at := glue.find(ending)) >= 0 and not glue[:at].strip():
                return at + len(ending)
        ends = [glue.index(ending) + len(ending) for ending in endings if ending and ending in glue]
        kept = turn.content[len(turn.content.rstrip()) :]
        return min(ends) if ends else len(kept) if glue.startswith(kept) else 0


def _without_echoes(found: list[tuple[int, int]], pieces: list[Piece]) -> list[tuple[int, int]]:
    """A template may repeat a call's name above its result, where the assistant did not write it."""
    seen: set[int] = set()
    kept = []
    for at, number in found:
        if number not in seen or pieces[number // 2].kind != "call":
            kept.append((at, number))
        seen.add(number)
    return kept


def _check_arguments(turn: Turn, written: str) -> None:
    for call in turn.calls:
        for key in map(str, call.arguments):
            if not any(
                form in written for form in (key, json.dumps(key), json.dumps(key, ensure_ascii=False))
            ):
                raise Lost(f"the argument {key} of a call to {call.name}")
