"""Writes a conversation with the model's template, adapting it where the template would lose something."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nbfinetune.data.dialect import Dialect
from nbfinetune.data.examples import Text
from nbfinetune.data.messages import Conversation, Turn
from nbfinetune.data.rows import BadRow, Notes
from nbfinetune.data.spans import Lost, Rendered, SpanFinder

_FOLDED = "The template would lose the system prompt of {rows}, so it was put at the start of a user turn."
_ALTERNATED = (
    "The template needs turns to alternate, and those of {rows} do not. "
    "Neighbours with the same role were joined, and an empty user turn put before an opening answer."
)
_INLINED = (
    "The template has no field for reasoning, so that of {rows} was put in the answer, in <think> tags."
)
_DROPPED = (
    "The template drops reasoning from {rows}, so the model will not learn it there. "
    "To keep it, make one example per turn: `split_turns: true` under `data:`."
)
_RESTORED = (
    "The template drops even the last turn's reasoning, so in {rows} it was put back after the prompt."
)
_REWRITTEN = "The template changes the text of {rows}. Check them in the preview."
_OTHER_TEMPLATE = "Use a model or a `chat_template:` that can write it, such as `chatml`"


class ChatWriter:
    def __init__(self, tokenizer: Any, stops: set[str], split_turns: bool, notes: Notes) -> None:
        self.dialect = Dialect(tokenizer, stops)
        self._finder = SpanFinder(self.dialect)
        self._split_turns, self._notes = split_turns, notes
        self._has_calls = False
        # With nothing after the last answer, the model would never learn to stop.
        self._appended = (
            "" if self.dialect.last_ending else self.dialect.earlier_ending or tokenizer.eos_token
        )
        if self._appended:
            notes.say(f"The template puts no token after the last answer, so {self._appended} was added.")

    def endings(self) -> list[str]:
        """The tokens after which the model should stop generating."""
        ending = self.dialect.units(self._appended or self.dialect.last_ending)[-1:]
        return [*ending, self.dialect.call_ending] if self._has_calls else ending

    def write(self, conversation: Conversation) -> list[Text]:
        turns = conversation.turns
        if any(turn.calls for turn in turns):
            self._has_calls = True
            if not self.dialect.writes_calls:
                raise BadRow(f"the chat template would drop or garble its tool calls. {_OTHER_TEMPLATE}")
        homeless = any(turn.reasoning for turn in turns) and not self.dialect.writes_reasoning
        if homeless and (self._split_turns or self.dialect.keeps_think_tags):
            turns = [_reasoning_inline(turn) for turn in turns]
            self._notes.count(_INLINED)
        if not self._split_turns:
            return [self._write_one(turns, conversation.tools)]
        context = [replace(turn, trained=False) for turn in turns]
        answers = [n for n, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
        return [self._write_one([*context[:n], turns[n]], conversation.tools) for n in answers]

    def _write_one(self, turns: list[Turn], tools: list[dict[str, Any]]) -> Text:
        turns, rendered = self._adapt(turns, tools)
        text, spans = rendered.text, rendered.spans
        if rendered.rewritten:
            self._notes.count(_REWRITTEN)
        if any(turns[piece.turn].trained for piece in rendered.dropped_reasoning):
            if self._split_turns and "</think>" in turns[-1].content and not turns[-1].calls:
                text, spans = self._restore_reasoning(turns, tools)
            elif self._split_turns:
                raise BadRow(f"the chat template would drop its reasoning. {_OTHER_TEMPLATE}")
            else:
                self._notes.count(_DROPPED)
        if self._appended and spans and turns[-1].role == "assistant" and turns[-1].trained:
            text = text[: spans[-1][1]] + self._appended
            spans[-1] = (spans[-1][0], len(text))
        return Text(text, spans)

    def _adapt(self, turns: list[Turn], tools: list[dict[str, Any]]) -> tuple[list[Turn], Rendered]:
        problems = []
        for variant, changes in _variants(turns):
            try:
                rendered = self._finder.render(variant, tools)
            except BadRow as problem:
                problems.append(problem)
                continue
            for change in changes:
                self._notes.count(change)
            return variant, rendered
        # The last variant got furthest, unless it broke a rule that the row itself kept.
        cause = next((problem for problem in reversed(problems) if isinstance(problem, Lost)), problems[0])
        spoken_calls = any(turn.calls and turn.content for turn in turns[:-1]) and not self._split_turns
        raise BadRow(f"{cause}. {_OTHER_TEMPLATE}{', or try `split_turns: true`' if spoken_calls else ''}")

    def _restore_reasoning(
        self, turns: list[Turn], tools: list[dict[str, Any]]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The prompt as the model gets it, and then the whole answer as the model should write it."""
        (prompt,) = self.dialect.render([turns[:-1]], tools, prompt=True)
        answer = turns[-1].content
        if prompt.rstrip().endswith("<think>"):
            answer = answer.lstrip().removeprefix("<think>").lstrip("\n")
        self._notes.count(_RESTORED)
        text = prompt + answer + self.dialect.last_ending
        return text, [(len(prompt), len(text))]


def _reasoning_inline(turn: Turn) -> Turn:
    if not turn.reasoning:
        return turn
    return replace(turn, content=f"<think>\n{turn.reasoning}\n</think>\n\n{turn.content}", reasoning="")


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _system_folded(turns: list[Turn]) -> list[Turn]:
    folded, waiting = [], ""
    for turn in turns:
        if turn.role == "system":
            waiting = _joined(waiting, turn.content)
            continue
        if waiting and turn.role == "user":
            turn = replace(turn, content=_joined(waiting, turn.content))
        elif waiting:
            folded.append(Turn("user", waiting))
        folded.append(turn)
        waiting = ""
    return [*folded, Turn("user", waiting)] if waiting else folded


def _alternating(turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for turn in turns:
        last = result[-1] if result else None
        if turn.role == "assistant" and (last is None or last.role == "system"):
            result += [Turn("user", ""), turn]
        elif last is None or last.role != turn.role or turn.role == "tool" or last.calls:
            result.append(turn)
        elif turn.role == "assistant" and last.trained != turn.trained:
            result += [Turn("user", ""), turn]
        else:
            content, reasoning = _joined(last.content, turn.content), _joined(last.reasoning, turn.reasoning)
            result[-1] = replace(turn, content=content, reasoning=reasoning)
    return result


def _variants(turns: list[Turn]) -> Iterator[tuple[list[Turn], tuple[str, ...]]]:
    """The conversation as it is, and then changed more and more, each with the warnings that it earns."""
    yield turns, ()
    if (folded := _system_folded(turns)) != turns:
        yield folded, (_FOLDED,)
    if (alternating := _alternating(turns)) != turns:
        yield alternating, (_ALTERNATED,)
    if folded != turns and (both := _alternating(folded)) != folded:
        yield both, (_FOLDED, _ALTERNATED)
