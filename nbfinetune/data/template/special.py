"""Deals with special tokens that are typed into the data, which the model sees as those tokens."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nbfinetune.data.formats.examples import EMPTY_ANSWER, Text
from nbfinetune.data.formats.messages import Turn
from nbfinetune.data.rows import BadRow, Notes
from nbfinetune.data.template.probe import TemplateProbe

# Data is often written with the stop token of another model.
_USUAL_STOPS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>")
_WRITTEN_BY_ANSWERS = {"<think>", "</think>"}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or r"(?!)")


class SpecialTokens:
    def __init__(self, tokenizer: Any, stops: set[str], notes: Notes) -> None:
        self._notes = notes
        self._special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._typed = _any_of(self._special - _WRITTEN_BY_ANSWERS)
        self._stops = (*stops, *_USUAL_STOPS)
        self._structure = set(self._stops)

    def learn(self, probe: TemplateProbe) -> None:
        """Adds the tokens with which the chat template opens and closes turns."""
        endings = [probe.units(ending)[-1] for ending in (probe.last_ending, probe.earlier_ending) if ending]
        self._stops += tuple(filter(probe.is_marker, endings))
        self._structure |= {*self._stops, *probe.units(probe.sample)}

    def checked(self, turn: Turn) -> Turn:
        """The turn without a stop token at its end: the template writes its own."""
        if turn.role == "assistant" and (content := self.without_stops(turn.content)) != turn.content:
            self._notes.count(
                "Removed the stop token typed after the answer in {rows}. The template adds one."
            )
            if turn.trained and not (content or turn.calls):
                raise BadRow(EMPTY_ANSWER)
            gone = len(turn.content) - len(content)
            untrained = [(start + gone, min(end + gone, 0)) for start, end in turn.untrained if start < -gone]
            turn = replace(turn, content=content, untrained=untrained)
        texts = (turn.content, turn.reasoning, *(str(call.arguments) for call in turn.calls))
        for token in self._typed.findall("\n".join(texts)):
            if token in self._structure:
                raise BadRow(
                    f"its text holds {token}, which the model takes for the start or end of a turn. Remove "
                    "it: the chat template adds such tokens. Text that is already formatted needs "
                    "`task: text`"
                )
            self._note(token)
        return turn

    def with_one_ending(self, text: Text) -> Text:
        """A plain text that ends in a stop token gets no second one."""
        if found := self._typed.search(text.text):
            self._note(found[0])
        body = self.without_stops(text.text)
        if body == text.text or text.label is not None:
            return text
        if text.spans and len(body) <= text.spans[0][0]:
            raise BadRow(EMPTY_ANSWER)
        typed = text.text[len(body) :].lstrip()
        stop = next(stop for stop in self._stops if typed.startswith(stop))
        ended = stop in self._special  # another model's would be spelt out, so this model's EOS replaces it
        kept = text.text[: len(text.text) - len(typed) + len(stop)] if ended else body
        return Text(kept, text.spans and [(text.spans[0][0], len(kept))], ended=ended)

    def without_stops(self, text: str) -> str:
        while (bare := text.rstrip()).endswith(self._stops):
            text = bare.removesuffix(next(filter(bare.endswith, self._stops))).rstrip()
        return text

    def _note(self, token: str) -> None:
        self._notes.count(f"The special token {token} is in the text of {{rows}}, and is read as that token.")
