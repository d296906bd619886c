"""Renders a conversation and finds the characters that the assistant wrote.

A turn starts where the template's generation prompt stops agreeing with the text, since from there on the
model is on its own. It ends with the token that the template puts after an answer.
"""

import itertools
import json
from typing import Any, NamedTuple

from nbfinetune.data.formats.messages import Turn
from nbfinetune.data.rows import IMAGE_MARK, BadRow
from nbfinetune.data.template.marks import Marked, Piece, mark, unmarked
from nbfinetune.data.template.probe import Rejected, TemplateProbe
from nbfinetune.data.template.skeletons import Shape, Skeletons, Spans

_OWN = ("assistant", "reasoning", "call")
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
    spans: Spans
    incomplete: set[int]
    """The trained turns that lack their reasoning, or their text beside a call. They have no span."""
    rewritten: bool
    """Whether the template changed the inside of a text."""


class TextAfterResult(BadRow):
    def __init__(self) -> None:
        super().__init__("the chat template would end the turn between a tool's result and the answer")


class SpanFinder:
    def __init__(self, probe: TemplateProbe) -> None:
        self.probe = probe
        self._header_lengths: dict[tuple[str, str], int] = {}
        self._skeletons = Skeletons()

    def render(self, turns: list[Turn], tools: list[dict[str, Any]]) -> Rendered:
        shape = None if tools or any(IMAGE_MARK.search(turn.content) for turn in turns) else Shape.of(turns)
        if shape and self._skeletons.knows(shape):
            (text,) = self.probe.render([turns])
            if (spans := self._skeletons.spans(shape, text)) is not None:
                return Rendered(text, spans, set(), False)
        rendered, found = self._by_marks(turns, tools)
        if shape and not rendered.rewritten and all(n == number for n, (_, number) in enumerate(found)):
            self._skeletons.learn(shape, rendered.text, [at for at, _ in found], rendered.spans)
        return rendered

    def _by_marks(
        self, turns: list[Turn], tools: list[dict[str, Any]]
    ) -> tuple[Rendered, list[tuple[int, int]]]:
        marked = Marked(turns)
        text, with_marks = self.probe.render([turns, marked.turns], tools)
        bare, found = marked.find(with_marks)
        lost = marked.lost(found)
        if kinds := dict.fromkeys(piece.kind for piece in lost if not self._is_thought(piece, turns)):
            raise Lost(" and ".join(_LOSSES[kind] for kind in kinds))
        if any(tool["function"]["name"] not in text for tool in tools) or (
            tools and self._ignores(turns, text)
        ):
            raise Lost("the definitions of the tools")
        if bare != text:
            raise BadRow("the chat template treats this row's text specially, so its turns cannot be found")

        found = _without_echoes(found, marked.pieces)
        rewritten = any(
            number % 2 == 0
            and piece.kind != "tool"
            and not text.startswith(IMAGE_MARK.split(piece.text)[0].rstrip(), at)
            for at, number in found
            for piece in [marked.pieces[number // 2]]
        )
        incomplete = {piece.turn for piece in lost if turns[piece.turn].trained}
        spans: Spans = []
        for index, own in self._turn_spans(text, found, marked, turns, tools).items():
            if turns[index].trained and index not in incomplete:
                _check_arguments(turns[index], "".join(text[start:end] for start, end in own))
                if turns[index].untrained:
                    ends = (at for at, n in found if marked.pieces[n // 2][:2] == (index, "assistant"))
                    own = _without_untrained(own, turns[index], text, max(ends))
                spans += own
        return Rendered(text, _in_order(spans), incomplete, rewritten), found

    def _is_thought(self, piece: Piece, turns: list[Turn]) -> bool:
        """Whether a template may drop it once the conversation has gone on."""
        beside_call = piece.kind == "assistant" and turns[piece.turn].calls and piece.turn < len(turns) - 1
        return piece.kind == "reasoning" or bool(beside_call and self.probe.writes_text_with_calls)

    def _turn_spans(
        self, text: str, found: list[tuple[int, int]], marked: Marked, turns: list[Turn], tools: list[Any]
    ) -> dict[int, Spans]:
        """A turn has two spans where the template writes a tool's result between its call and its text."""
        pieces = [marked.pieces[number // 2] for _, number in found]
        owners = [piece.turn if piece.kind in _OWN else None for piece in pieces]
        spans: dict[int, Spans] = {}
        runs_on = False
        for index, group in itertools.groupby(range(len(found)), owners.__getitem__):
            if index is None:
                continue
            places = list(group)
            first, last = places[0], places[-1]
            start, anchor = found[first - 1] if first else (0, None)
            after_result = first > 0 and pieces[first - 1].kind == "tool" and pieces[first - 1].turn > index
            if not runs_on:
                asked = pieces[first - 1].turn + 1 if after_result else index
                start += self._header_length(text[start : found[first][0]], marked, asked, anchor, tools)
            is_last, end = last + 1 == len(found), found[last][0]
            glue = text[end : None if is_last else found[last + 1][0]]
            runs_on = after_result and not is_last and owners[last + 1] is not None
            if runs_on and self._has_boundary(glue):
                raise TextAfterResult
            if not runs_on and (turns[index].trained or after_result):
                calls = any(pieces[place].kind == "call" for place in places)
                end += (
                    self._call_end(glue, is_last) if calls else self._answer_end(glue, turns[index], is_last)
                )
            spans.setdefault(index, []).append((start, end))
        return spans

    def _has_boundary(self, glue: str) -> bool:
        probe = self.probe
        return any(sign and sign in glue for sign in (probe.earlier_ending, probe.header))

    def _ignores(self, turns: list[Turn], text: str) -> bool:
        try:
            return self.probe.render([turns])[0] == text
        except Rejected:
            return False

    def _header_length(
        self, glue: str, marked: Marked, index: int, anchor: int | None, tools: list[dict[str, Any]]
    ) -> int:
        """How much of the template's text before an answer is still prompt."""
        key = (glue, marked.turns[index - 1].role if index else "")
        if (known := self._header_lengths.get(key)) is not None:
            return known
        header, length = self.probe.header, 0
        try:
            (prompt,) = self.probe.render([marked.turns[:index]], tools, prompt=True) if index else ("",)
            tail = prompt if anchor is None else prompt.rpartition(mark(anchor))[2]
            length = len(self.probe.common(glue, unmarked(tail)))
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

    def _call_end(self, glue: str, is_last: bool) -> int:
        """How much of the template's text after the name of a turn's last call is still the assistant's."""
        probe = self.probe
        endings = (probe.call_ending, probe.last_ending, probe.earlier_ending)
        # The glue holds the arguments, in which anything may have been typed: search from the end.
        tokens = [probe.units(ending)[-1] for ending in endings if ending]
        if ends := [glue.rindex(token) + len(token) for token in tokens if token in glue]:
            return max(ends)
        if is_last:
            return len(glue.rstrip())
        raise BadRow("the chat template puts no token after a tool call, so the turn has no clear end")

    def _answer_end(self, glue: str, turn: Turn, is_last: bool) -> int:
        """How much of the template's text after an answer is still the assistant's."""
        probe = self.probe
        endings = (probe.last_ending, probe.earlier_ending)
        for ending in endings if is_last else endings[::-1]:
            if ending and (at := glue.find(ending)) >= 0 and not glue[:at].strip():
                return at + len(ending)
        endings_too = (*endings, probe.call_ending) if turn.calls else endings
        if ends := [glue.index(ending) + len(ending) for ending in endings_too if ending and ending in glue]:
            return min(ends)
        if probe.earlier_ending and not is_last:
            raise BadRow("the chat template puts no token after one of its answers, so it has no clear end")
        kept = turn.content[len(turn.content.rstrip()) :]
        return len(kept) if glue.startswith(kept) else 0


def _in_order(spans: Spans) -> Spans:
    """Sorted, and with no overlap."""
    result: Spans = []
    for start, end in sorted(spans):
        result.append((max(start, result[-1][1]) if result else start, end))
    return result


def _without_untrained(spans: Spans, turn: Turn, text: str, at: int) -> Spans:
    """`at` is the place in the text after the last letter of the turn's content."""
    so_far, written = text[:at], turn.content.rstrip()
    spaces = turn.content[len(written) :]
    last = at + len(spaces) if text.startswith(spaces, at) else at  # templates may trim them
    for start, end in turn.untrained:
        rest = written[len(turn.content) + start :]
        if not so_far.endswith(rest.lstrip()):
            raise BadRow("the chat template changes an answer, so its untrained part cannot be found")
        low = at - len(rest if so_far.endswith(rest) else rest.lstrip())
        high = min(at + len(spaces) + end, last)
        if low < high:
            sides = [side for a, b in spans for side in ((a, min(b, low)), (max(a, high), b))]
            spans = [(a, b) for a, b in sides if a < b]
    return spans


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
