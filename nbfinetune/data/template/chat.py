"""Writes a conversation with the model's template, adapting it where the template would lose something."""

import re
from dataclasses import replace
from typing import Any

from nbfinetune.data.formats.examples import Text
from nbfinetune.data.formats.messages import Conversation, Turn
from nbfinetune.data.rows import BadRow, Notes
from nbfinetune.data.template.probe import THINK_TAGS, TemplateProbe
from nbfinetune.data.template.spans import Lost, Rendered, SpanFinder, TextAfterResult
from nbfinetune.data.template.variants import MOVED, variants

_INLINED = (
    "The template has no field for reasoning, so that of {rows} was put in the answer, in <think> tags."
)
_SPLIT = "The template drops part of earlier turns, such as reasoning, so {rows} became several examples."
_RESTORED = "The template drops even the last turn's reasoning, so in {rows} it was put after the prompt."
_REWRITTEN = "The template changes the text of {rows}, as it will when serving."
_OTHER_TEMPLATE = "Use a model or a `chat_template:` that can write it, such as `chatml`"
_TYPED_THOUGHT = re.compile(r"(.*</think>\s*)(.*)", re.S)
_EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\s*")
_Tools = list[dict[str, Any]]


class ChatWriter:
    def __init__(self, tokenizer: Any, stops: set[str], split_turns: bool, notes: Notes) -> None:
        self.probe = TemplateProbe(tokenizer, stops)
        self._finders = {self.probe: SpanFinder(self.probe)}
        self._split_turns, self._notes = split_turns, notes
        self._has_calls = False
        # With nothing after the last answer, the model would never learn to stop.
        self._appended = "" if self.probe.last_ending else self.probe.earlier_ending or tokenizer.eos_token
        if self._appended:
            notes.say(f"The template puts no token after the last answer, so {self._appended} was added.")

    def endings(self) -> list[str]:
        """The tokens after which the model should stop generating."""
        ending = self.probe.units(self._appended or self.probe.last_ending)[-1:]
        return [*ending, self.probe.call_ending] if self._has_calls else ending

    def write(self, conversation: Conversation) -> list[Text]:
        turns, probe = conversation.turns, self.probe
        if any(turn.calls for turn in turns):
            self._has_calls = True
            if not probe.writes_calls:
                raise BadRow(f"the chat template would drop or garble its tool calls. {_OTHER_TEMPLATE}")
        if any(map(_reasons, turns)):
            probe = probe.thinking
            turns = [self._reasoning_placed(turn, probe) for turn in turns]
            for switch in probe.variables:
                self._notes.count(f"For the reasoning in {{rows}}, the template was given `{switch}: true`.")
        if probe not in self._finders:
            self._finders[probe] = SpanFinder(probe)
        groups = [turns]
        if self._split_turns:
            groups = [_up_to(turns, {n}) for n, t in enumerate(turns) if t.role == "assistant" and t.trained]
        finder = self._finders[probe]
        return [text for group in groups for text in self._examples(group, conversation.tools, finder)]

    def write_prompt(self, turns: list[Turn], tools: _Tools) -> str:
        """Up to where the model answers. It is adapted as it would be with an answer."""
        if tools or any(turn.calls for turn in turns):
            self._has_calls = True
            if not self.probe.writes_calls:
                raise BadRow(f"the chat template cannot write tool calls. {_OTHER_TEMPLATE}")
        context = [replace(turn, trained=False) for turn in turns]
        adapted, _ = self._adapt([*context, Turn("assistant", "Yes.")], tools, self._finders[self.probe])
        return self.probe.render([adapted[:-1]], tools, prompt=True)[0]

    def _reasoning_placed(self, turn: Turn, probe: TemplateProbe) -> Turn:
        """In the field or in the text, whichever gives the form that this model writes."""
        if probe.writes_reasoning or probe.doubles_think_tags or probe.thought_frame != THINK_TAGS:
            thought, answer = _thought_and_answer(turn)
            if not turn.reasoning and thought.lstrip().startswith("<think>"):
                reasoning = thought.strip().removeprefix("<think>").removesuffix("</think>").strip("\n")
                return replace(turn, content=answer, reasoning=reasoning)
        elif turn.reasoning and probe.keeps_think_tags:
            self._notes.count(_INLINED)
            return replace(turn, content=turn.reasoning.join(THINK_TAGS) + turn.content, reasoning="")
        return turn

    def _examples(self, turns: list[Turn], tools: _Tools, finder: SpanFinder) -> list[Text]:
        """Each trained turn once, in a part of the conversation for which the template writes all of it."""
        texts = []
        while True:
            turns, rendered = self._adapt(turns, tools, finder)
            last, incomplete = len(turns) - 1, rendered.incomplete
            if last in incomplete:
                texts.append(self._closed(self._restored(_up_to(turns, {last}), tools, finder), turns[last]))
            if rendered.spans:
                ended = turns[last].role == "assistant" and turns[last].trained and last not in incomplete
                text = Text(rendered.text, rendered.spans)
                texts.append(self._closed(text, turns[last]) if ended else text)
            if not incomplete - {last}:
                break
            turns = _up_to(turns, incomplete - {last})
        if len(texts) > 1:
            self._notes.count(_SPLIT)
        return texts[::-1]

    def _closed(self, text: Text, last: Turn) -> Text:
        if not (self._appended and text.spans):
            return text
        (start, end), ending = text.spans[-1], (last.calls and self.probe.call_ending) or self._appended
        return Text(text.text[:end] + ending, [*text.spans[:-1], (start, end + len(ending))])

    def _adapt(self, turns: list[Turn], tools: _Tools, finder: SpanFinder) -> tuple[list[Turn], Rendered]:
        problems: list[BadRow] = []
        for variant, changes in variants(turns):
            if MOVED in changes and not any(isinstance(one, TextAfterResult) for one in problems):
                continue
            try:
                rendered = finder.render(variant, tools)
            except BadRow as problem:
                problems.append(problem)
                continue
            for change in (*changes, _REWRITTEN) if rendered.rewritten else changes:
                self._notes.count(change)
            return variant, rendered
        # The last variant got furthest, unless it broke a rule that the row itself kept.
        cause = next((problem for problem in reversed(problems) if isinstance(problem, Lost)), problems[0])
        raise BadRow(f"{cause}. {_OTHER_TEMPLATE}")

    def _restored(self, turns: list[Turn], tools: _Tools, finder: SpanFinder) -> Text:
        """The prompt as the model gets it, and then the last turn's reasoning and answer."""
        probe, (thought, answer) = finder.probe, _thought_and_answer(turns[-1])
        opening, closing = probe.thought_frame
        thought = (turns[-1].reasoning and turns[-1].reasoning.join((opening, closing))) + thought
        bare = finder.render([*turns[:-1], replace(turns[-1], content=answer, reasoning="")], tools)
        (prompt,) = probe.render([turns[:-1]], tools, prompt=True)
        opens_untrained = any(start == -len(answer) for start, _ in turns[-1].untrained)
        if not bare.spans or opens_untrained or prompt.rstrip().endswith(closing.strip()):
            raise BadRow(f"the chat template would drop its reasoning. {_OTHER_TEMPLATE}")
        if prompt.rstrip().endswith(opening.strip()):
            thought = thought.lstrip().removeprefix(opening.strip())
            thought = thought.lstrip("\n") if prompt.endswith("\n") else thought
        start, end = bare.spans[0][0], bare.spans[-1][1]
        if empty := _EMPTY_THOUGHT.match(bare.text, start):
            start = empty.end()
        shift = len(prompt) + len(thought) - start
        spans = [(max(low, start) + shift, high + shift) for low, high in bare.spans]
        self._notes.count(_RESTORED)
        return Text(prompt + thought + bare.text[start:end], [(len(prompt), spans[0][1]), *spans[1:]])


def _reasons(turn: Turn) -> bool:
    typed = turn.role == "assistant" and "</think>" in turn.content and not _EMPTY_THOUGHT.match(turn.content)
    return bool(turn.reasoning or typed)


def _thought_and_answer(turn: Turn) -> tuple[str, str]:
    """The content, cut after reasoning that is typed into it. It stays whole if some of that is untrained."""
    typed = _TYPED_THOUGHT.match(turn.content) if turn.role == "assistant" else None
    if not typed or any(start < -len(typed[2]) for start, _ in turn.untrained):
        return "", turn.content
    return typed[1], typed[2]


def _up_to(turns: list[Turn], trained: set[int]) -> list[Turn]:
    return [replace(turn, trained=n in trained) for n, turn in enumerate(turns[: max(trained) + 1])]
