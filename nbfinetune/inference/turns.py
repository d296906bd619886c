"""Reads what the model wrote in a turn, and writes the results of its tool calls as the template would."""

import contextlib
import json
import re
from functools import cached_property
from typing import Any

from nbfinetune.data.formats.messages import Call, Turn
from nbfinetune.data.template.marks import mark
from nbfinetune.data.template.probe import Rejected, TemplateProbe

_THOUGHTS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
_JSON_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>", re.DOTALL)


def reasoning_and_answer(text: str) -> tuple[str, str]:
    """Reasoning that never ends leaves no answer."""
    for opening, closing in _THOUGHTS.items():
        if text.lstrip().startswith(opening):
            reasoning, _, answer = text.lstrip().removeprefix(opening).partition(closing)
            return reasoning.strip(), answer.strip()
    return "", text.strip()


class Turns:
    def __init__(self, tokenizer: Any, stops: list[int], tools: list[dict[str, Any]]) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._stops = set(tokenizer.convert_ids_to_tokens(stops))

    def decode(self, ids: list[int]) -> str:
        """With special tokens: a reward may well look for them."""
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def opening(self, before: list[int]) -> str:
        """The tag with which the template has opened the model's reasoning, if it has."""
        tail = self.decode(before[-16:])
        return next((tail[tail.rindex(tag) :] for tag in _THOUGHTS if tail.rstrip().endswith(tag)), "")

    def as_text(self, text: str) -> str:
        """What a tool or an environment says must not start or end a turn."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def message(self, before: list[int], ids: list[int], stopped: bool) -> dict[str, Any]:
        """The assistant's. A call that cannot be parsed stays text."""
        text = self.opening(before) + self.decode(ids[: len(ids) - stopped])
        if self._tools and stopped:
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                parsed = self._parse(before, ids, text)
                calls = [call["function"] for call in parsed.get("tool_calls") or []]
                if calls and all(
                    isinstance(c["name"], str) and isinstance(c["arguments"], dict) for c in calls
                ):
                    return {"role": "assistant", "content": "", **parsed}
        return {"role": "assistant", "content": text}

    def results(self, names: list[str], texts: list[str]) -> list[int] | None:
        """What follows a turn's stop token, up to where the model goes on. None if the template refuses."""
        calls = [Call(name, {"key": mark(1)}, f"call{number:05d}") for number, name in enumerate(names)]
        answers = [
            Turn("tool", self.as_text(text), call_id=call.id) for call, text in zip(calls, texts, strict=True)
        ]
        probe = self._probe
        turns = [Turn("user", mark(0)), Turn("assistant", "", calls=calls), *answers]
        try:
            (text,) = probe.render([turns], self._tools, prompt=True)
        except Rejected:  # some take only one call in a turn
            return None
        return self.encode(
            text.rpartition(mark(1))[2].partition(probe.call_ending or self._tokenizer.eos_token)[2]
        )

    def _parse(self, before: list[int], ids: list[int], text: str) -> dict[str, Any]:
        if getattr(self._tokenizer, "response_template", None):
            return self._tokenizer.parse_response(ids, prefix=before, tools=self._tools) or {}
        calls = [{"type": "function", "function": json.loads(call)} for call in _JSON_CALL.findall(text)]
        return {"content": _JSON_CALL.sub("", text), "tool_calls": calls}

    @cached_property
    def _probe(self) -> TemplateProbe:
        return TemplateProbe(self._tokenizer, self._stops)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")
