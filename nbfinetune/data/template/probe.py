"""Learns how a chat template writes, by rendering small conversations with it."""

import itertools
import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from nbfinetune.data.formats.messages import Call, Turn
from nbfinetune.data.rows import IMAGE_MARK, BadRow
from nbfinetune.data.template.marks import mark
from nbfinetune.errors import InputError

# What a control token looks like. It matters only where the tokenizer lacks the template's own tokens.
_MARKER = r"<[|｜][^<>\s]+[|｜]>|<[/|]?[A-Za-z_]+\|?>|\[/?[A-Z_]+\]"
_A, _B, _C, _D, _E = (mark(number) for number in range(5))
_ABSENT = object()
_THINKING_SWITCHES = ("enable_thinking", "thinking")
THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_OTHER_THOUGHT_FRAMES = [("<|channel>thought\n", "\n<channel|>")]
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "parameters": {"type": "object", "properties": {"key": {"type": "string"}}},
        },
    }
]
_CALL = Call("look_up", {"key": _B}, "call_1")


class Rejected(BadRow):
    """The template raised an error."""


class CallStyle(NamedTuple):
    """What a template needs before it writes a tool call. The defaults are Transformers' convention."""

    arguments_as_text: bool = False
    short_ids: bool = False
    descriptions: bool = False
    no_content: Any = _ABSENT


class TemplateProbe:
    def __init__(self, tokenizer: Any, stops: set[str], variables: dict[str, Any] | None = None) -> None:
        self.tokenizer, self.variables = tokenizer, variables or {}
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self._added = set(added)
        longest_first = map(re.escape, sorted(added, key=len, reverse=True))
        self._units = re.compile("|".join([*longest_first, _MARKER, r"\w+", r"[\s\S]"]))
        self._stops = stops

        turns = [Turn("user", _A), Turn("assistant", _B), Turn("user", _C), Turn("assistant", _D)]
        self._as_parts = False
        if not self._keeps(Turn("assistant", _E)):  # templates for images want a text as a list of parts
            self._as_parts = True
            self._as_parts = self._keeps(Turn("assistant", _E))
        try:
            asked, prompted = (self.render([turns[:1]], prompt=prompt)[0] for prompt in (False, True))
            short, long = self.render([turns[:2], turns])
        except Rejected as error:
            raise InputError(
                f"On a plain conversation, {error}. Check it, or set `chat_template:`."
            ) from None
        if not (_A in prompted and _A in short and _B in short):
            raise InputError("The chat template leaves out the user's or the assistant's text. Check it.")
        self.sample = re.sub("|".join((_A, _B, _C, _D)), " ", long)
        """The template's own words, from a plain conversation."""
        self.prompts = asked != prompted
        """Whether the template has a generation prompt at all."""
        glue = _between(short, _A, _B)
        opened = self.common(glue, _between(prompted, _A)) if self.prompts else glue.rstrip(" ")
        self.header = opened[len(self.common(opened, _between(asked, _A))) :]
        """What announces the assistant's turn."""
        self.last_ending, self.earlier_ending = self._endings(_between(short, _B), _between(long, _B, _C))
        self.sample += self.last_ending

    def render(
        self,
        conversations: list[list[Turn]],
        tools: list[dict[str, Any]] | None = None,
        prompt: bool = False,
        style: CallStyle | None = None,
    ) -> list[str]:
        if tools and (style or self.call_style).descriptions:
            tools = [{**tool, "function": {"description": "", **tool["function"]}} for tool in tools]
        messages = [self._messages(turns, style) for turns in conversations]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt, **self.variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise Rejected(f"the chat template fails: {str(error).rstrip('.!')[:200]}") from None

    def _messages(self, turns: list[Turn], style: CallStyle | None) -> list[dict[str, Any]]:
        messages = []
        waiting: list[tuple[Call, str]] = []
        serial = itertools.count(1)
        for turn in turns:
            message: dict[str, Any] = {"role": turn.role, "content": turn.content}
            if turn.reasoning:
                message["reasoning_content"] = message["reasoning"] = message["thinking"] = turn.reasoning
            if turn.calls:
                style = style or self.call_style
                waiting = [(call, _call_id(call.id, next(serial), style)) for call in turn.calls]
                message["tool_calls"] = [_call(call, id_, style) for call, id_ in waiting]
                if not turn.content:
                    message["content"] = style.no_content
                    if style.no_content is _ABSENT:
                        del message["content"]
            elif turn.role == "tool" and waiting:
                place = next((n for n, (call, _) in enumerate(waiting) if call.id == turn.call_id), 0)
                answered, message["tool_call_id"] = waiting.pop(place)
                message["name"] = answered.name
            elif turn.name:
                message["name"] = turn.name
            if IMAGE_MARK.search(turn.content):
                texts = filter(None, IMAGE_MARK.split(turn.content))
                message["content"] = [
                    {"type": "image"} if IMAGE_MARK.match(text) else {"type": "text", "text": text}
                    for text in texts
                ]
            elif self._as_parts and isinstance(message.get("content"), str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            messages.append(message)
        return messages

    def units(self, text: str) -> list[str]:
        return self._units.findall(text)

    def is_marker(self, unit: str) -> bool:
        return unit in self._added or bool(re.fullmatch(_MARKER, unit))

    def common(self, first: str, second: str) -> str:
        """The start that two texts share, never ending inside a word or a control token."""
        pairs = zip(self.units(first), self.units(second), strict=False)
        return "".join(unit for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _up_to_stop(self, text: str) -> str:
        units = self.units(text.rstrip())
        end = next((n + 1 for n, unit in enumerate(units) if unit in self._stops), len(units))
        return "".join(units[:end])

    def _endings(self, after_last: str, before_next: str) -> tuple[str, str]:
        """What ends the last answer, and what ends an earlier one. Either may be empty."""
        if shared := self._up_to_stop(self.common(after_last, before_next)):
            return shared, shared
        first = next(iter(self.units(before_next.lstrip())), "")
        earlier = before_next[: before_next.index(first) + len(first)] if self.is_marker(first) else ""
        return self._up_to_stop(after_last), earlier

    def _try_call(self, style: CallStyle) -> tuple[str, str] | None:
        """What follows a call's argument when the call ends the text, and when a result comes next."""
        tools, call = _TOOLS, Turn("assistant", "", calls=[_CALL])
        try:
            (text,) = self.render([[Turn("user", _A), call]], tools, style=style)
        except Rejected:
            return None
        if _B not in text or f'\\"{_B}' in text or f"'key': '{_B}'" in text or "None" in _between(text, _A):
            return None  # dropped, encoded twice, or printed as Python would
        try:
            (longer,) = self.render([[Turn("user", _A), call, Turn("tool", _C)]], tools, style=style)
        except Rejected:
            longer = text
        return _between(text, _B), _between(longer, _B, _C)

    @cached_property
    def _calls(self) -> tuple[CallStyle, str]:
        switches = (False, True)
        for options in itertools.product(switches, switches, switches):
            styles = (CallStyle(*options, no_content) for no_content in (_ABSENT, "", None))
            if working := [(style, tails) for style in styles if (tails := self._try_call(style))]:
                # A template may close the turn only if it has content.
                style, tails = max(working, key=lambda found: self.last_ending in found[1][0])
                return style, self._call_ending(*tails)
        return CallStyle(no_content=""), ""

    def _call_ending(self, at_the_end: str, before_result: str) -> str:
        shared = self.common(at_the_end, before_result)
        if self.last_ending and self.last_ending in at_the_end:
            found = self.units(self.last_ending)[-1:]
        elif self.earlier_ending and not self.last_ending:  # the next turn's first token ends a turn
            found = self.units(before_result[len(shared) :].lstrip())[:1]
        else:
            found = self.units(self._up_to_stop(shared))[-1:]
        return found[0] if found and self.is_marker(found[0]) else ""

    @property
    def call_style(self) -> CallStyle:
        return self._calls[0]

    @property
    def call_ending(self) -> str:
        """The token that ends a turn with a tool call."""
        return self._calls[1]

    @cached_property
    def writes_calls(self) -> bool:
        return self._try_call(self.call_style) is not None

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether the template reads reasoning from a field of its own."""
        return self._keeps(Turn("assistant", _B, reasoning=_E))

    @cached_property
    def keeps_think_tags(self) -> bool:
        return _E in self._with_think_tags and not self.doubles_think_tags

    @cached_property
    def doubles_think_tags(self) -> bool:
        """Whether the template puts a tag of its own before reasoning that is typed into an answer."""
        return _between(self._with_think_tags, _A).count("think>") > 2

    @cached_property
    def _with_think_tags(self) -> str:
        try:
            return self.render([[Turn("user", _A), Turn("assistant", f"<think>{_E}</think>{_B}")]])[0]
        except Rejected:
            return ""

    @cached_property
    def writes_text_with_calls(self) -> bool:
        return self._keeps(Turn("assistant", _E, calls=[_CALL]))

    @cached_property
    def thought_frame(self) -> tuple[str, str]:
        """What the model writes around its reasoning, for where the template does not write it."""
        source = str(self.tokenizer.chat_template)
        return next((frame for frame in _OTHER_THOUGHT_FRAMES if frame[1].strip() in source), THINK_TAGS)

    @cached_property
    def thinking(self) -> "TemplateProbe":
        """The template with its thinking mode on, if it has one that is off."""
        asked = [[Turn("user", _A)]]
        for switch in _THINKING_SWITCHES:
            if re.search(rf"\b{switch}\b", str(self.tokenizer.chat_template)):
                other = TemplateProbe(self.tokenizer, self._stops, {switch: True})
                if other.render(asked, prompt=True) != self.render(asked, prompt=True):
                    return other
        return self

    def _keeps(self, answer: Turn) -> bool:
        try:
            return _E in self.render([[Turn("user", _A), answer]], _TOOLS if answer.calls else None)[0]
        except Rejected:
            return False


def _between(text: str, start: str, end: str | None = None) -> str:
    after = text.rpartition(start)[2]
    return after.partition(end)[0] if end else after


def _call_id(given: str | None, serial: int, style: CallStyle) -> str:
    fits = given and (not style.short_ids or (len(given) == 9 and given.isalnum()))
    return str(given) if fits else f"call{serial:05d}"


def _call(call: Call, id_: str, style: CallStyle) -> dict[str, Any]:
    as_text = style.arguments_as_text
    arguments = json.dumps(call.arguments, ensure_ascii=False, default=str) if as_text else call.arguments
    return {"id": id_, "type": "function", "function": {"name": call.name, "arguments": arguments}}
