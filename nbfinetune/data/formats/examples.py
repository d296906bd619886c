"""Turns a row into the example that it stands for."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nbfinetune.data.cells import as_label, as_text, describe, is_missing, nested
from nbfinetune.data.formats.labels import rating
from nbfinetune.data.formats.layouts import MASKS, Layout
from nbfinetune.data.formats.messages import Conversation, Ignored, Turn, read_tools, read_turn, read_turns
from nbfinetune.data.rows import BadRow
from nbfinetune.recipe.tasks import Task

IGNORED = -100
EMPTY_ANSWER = "the answer is empty, which teaches the model to say nothing. Fill it in, or remove the row"
SAME_ANSWERS = "the chosen and the rejected answer are the same. Change one, or remove the row"
_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")  # how the HH-RLHF family writes a conversation
_TURNS_AS_TEXT = re.compile(
    r"""\[\s*\{\s*["'](role|from|content)["'].*["'](content|value|role)["'].*\}\s*\]\s*$""", re.S
)


class Text(NamedTuple):
    text: str
    spans: list[tuple[int, int]] | None = None
    """The characters under the loss. None: all of them."""
    label: str | None = None
    ended: bool = False
    """Whether a plain text already ends in a stop token."""
    images: tuple[str, ...] = ()
    """Their names in the store, in the order of the text."""
    asked: str | None = None
    """Of a conversation: what the user says in it."""


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int] | None
    label: str | None = None
    images: tuple[str, ...] = ()


class Preference(NamedTuple):
    chosen: Conversation
    rejected: Conversation


class Rated(NamedTuple):
    conversation: Conversation
    label: str


Example = Conversation | Text | Tokens | Preference | Rated


def _optional_text(layout: Layout, row: Mapping[str, Any], part: str) -> str:
    value = layout.get(row, part)
    return "" if is_missing(value) else as_text(value, part)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _is_text_of_turns(value: Any) -> bool:
    return isinstance(value, str) and bool(_TURNS_AS_TEXT.match(value))


def _turns(layout: Layout, row: Mapping[str, Any], part: str, role: str) -> list[Turn]:
    """A prompt or an answer: a text, one turn, or a list of turns."""
    value = layout.get(row, part)
    # A table holds turns as text. In one column alone, that may be a text for the model to read or write.
    both = ("chosen", "rejected") if layout.format == "preference" else ("prompt", "completion")
    if all(_is_text_of_turns(layout.get(row, name)) for name in (part, *both)):
        value = nested(value, part)
    if isinstance(value, dict) and "messages" in value:
        return read_turns(value["messages"], layout.ignored)
    if _is_turn(value):
        return [read_turn(value, layout.ignored)]
    if isinstance(value, list) and value and _is_turn(value[0]):
        return read_turns(value, layout.ignored)
    return [Turn(role, as_text(value, part))]


def _history(value: Any, ignored: Ignored) -> list[Turn]:
    pairs = nested(value, "history") or []
    if isinstance(pairs, list) and pairs and _is_turn(pairs[0]):
        return read_turns(pairs, ignored)
    if not (isinstance(pairs, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs)):
        raise BadRow("the history must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return [Turn(role, as_text(text, "history")) for p in pairs for role, text in zip(roles, p, strict=True)]


def _prompt(layout: Layout, row: Mapping[str, Any]) -> list[Turn]:
    part = "messages" if "messages" in layout.parts else "prompt"
    # Answers inside a prompt are its context. Those of Alpaca's history are examples in their own right.
    turns = [replace(turn, trained=False) for turn in _turns(layout, row, part, "user")]
    if (extra := _optional_text(layout, row, "input")).strip() and turns:
        extra = layout.input_heading + extra
        turns[-1].content = f"{turns[-1].content}\n\n{extra}" if turns[-1].content else extra
    return _history(layout.get(row, "history"), layout.ignored) + turns


def _completion(layout: Layout, row: Mapping[str, Any]) -> list[Turn]:
    answer = _turns(layout, row, "completion", "assistant")
    if answer and (reasoning := _optional_text(layout, row, "reasoning")):
        answer[-1].reasoning = reasoning
    return answer


def _check_filled(turns: list[Turn]) -> None:
    asked, unasked = False, False
    for turn in turns:
        filled = bool(turn.content.strip() or turn.calls)
        unasked = unasked or (turn.role == "user" and not filled)
        asked = asked or (turn.role != "assistant" and filled)
        if turn.role == "assistant" and turn.trained:
            if not filled:
                raise BadRow(EMPTY_ANSWER)
            if unasked:
                raise BadRow("the prompt is empty. Fill it in, or remove the row")
    if not asked:
        raise BadRow("the conversation has no prompt. Add the user's turn, or remove the row")


def _with_system(layout: Layout, row: Mapping[str, Any], turns: list[Turn]) -> list[Turn]:
    if (system := _optional_text(layout, row, "system")).strip():
        if turns[0].role != "system":
            return [Turn("system", system), *turns]
        if turns[0].content.strip() != system.strip():
            raise BadRow("it has two system prompts, one in a column and one in the messages. Keep one")
    return turns


def read_prompt(layout: Layout, row: Mapping[str, Any], optional: bool) -> list[Turn]:
    """For GRPO. It may still end with an answer."""
    if layout.unused:
        layout.unused.check(row)
    if "messages" in layout.parts:
        turns = read_turns(layout.get(row, "messages"), layout.ignored)
    elif is_missing(value := layout.get(row, "prompt")):
        turns = [Turn("user", "")]
    elif _is_text_of_turns(value):
        turns = read_turns(value, layout.ignored)
    else:
        turns = _prompt(layout, row)
    if not any(turn.role == "user" and (optional or turn.content.strip()) for turn in turns):
        if not optional:
            raise BadRow("the prompt is empty. Fill it in, or remove the row")
        turns = [*turns, Turn("user", "")]
    return _with_system(layout, row, turns)


def _conversation(layout: Layout, row: Mapping[str, Any], turns: list[Turn]) -> Conversation:
    if not any(turn.role == "assistant" for turn in turns):
        raise BadRow("the conversation has no assistant turn, so there is nothing to learn from it")
    _check_filled(turns := _with_system(layout, row, turns))
    tools = layout.get(row, "tools")
    if tools is None and isinstance(request := layout.get(row, "prompt"), dict):  # OpenAI's preferences
        tools = request.get("tools")
    return Conversation(turns, read_tools(tools))


def _transcript(text: str) -> list[Turn]:
    pieces = _TRANSCRIPT.split(text)[1:]
    return [read_turn({"role": r, "content": c}) for r, c in zip(pieces[::2], pieces[1::2], strict=True)]


def _preference(layout: Layout, row: Mapping[str, Any]) -> Preference:
    prompt = _prompt(layout, row) if layout.parts.keys() & {"prompt", "messages"} else []
    if len(prompt) == 1 and _TRANSCRIPT.match(prompt[0].content):
        prompt = [turn for turn in _transcript(prompt[0].content) if turn.content]
    sides: list[list[Turn]] = []
    for part in ("chosen", "rejected"):
        value = layout.get(row, part)
        whole = isinstance(value, str) and _TRANSCRIPT.match(value)
        turns = _transcript(value) if whole else _turns(layout, row, part, "assistant")
        if not turns or turns[0].role == "assistant":
            prompt = prompt or (sides[0][:-1] if sides else [])  # it stands for the chosen side's last turn
            if not prompt:
                raise BadRow(f"the {part} answer has no prompt. Name its column: `columns: {{prompt: ...}}`")
            turns = prompt + turns
        sides.append(turns)
    said = [[(turn.role, turn.content, turn.reasoning, turn.calls) for turn in turns] for turns in sides]
    if said[0] == said[1]:
        raise BadRow(SAME_ANSWERS)
    same = [a == b for a, b in zip(*said, strict=False)]
    shared = min([*same, False].index(False), len(same) - 1)
    marked = [[replace(t, trained=t.trained and n >= shared) for n, t in enumerate(turns)] for turns in sides]
    return Preference(*(_conversation(layout, row, turns) for turns in marked))


def _rated(layout: Layout, row: Mapping[str, Any]) -> Rated:
    """The label is about the completion, or a conversation's last answer. All before that is context."""
    if "messages" in layout.parts:
        turns = read_turns(layout.get(row, "messages"), layout.ignored)
        start = max((n for n, turn in enumerate(turns) if turn.role == "assistant"), default=0)
    else:
        prompt = _prompt(layout, row)
        turns, start = prompt + _completion(layout, row), len(prompt)
    turns = [replace(turn, trained=turn.trained and n >= start) for n, turn in enumerate(turns)]
    return Rated(_conversation(layout, row, turns), rating(layout.get(row, "label")))


def _integers(value: Any, part: str) -> list[int]:
    value = nested(value, part)
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise BadRow(f"{part} must be a list of whole numbers")
    return value


def _tokens(layout: Layout, row: Mapping[str, Any]) -> Tokens:
    ids = _integers(layout.get(row, "input_ids"), "input_ids")
    label = as_label(layout.get(row, "label")) if "label" in layout.parts else None
    labels = _integers(layout.get(row, "labels"), "labels") if "labels" in layout.parts else list(ids)
    masks = [key for key in MASKS if row.get(key) is not None and key not in layout.ignored]
    lists = {key: _integers(row[key], key) for key in masks}
    for key, values in {"labels": labels, **lists}.items():
        if len(values) != len(ids):
            raise BadRow(f"it has {len(ids)} input_ids but {len(values)} {key}. They must be as many")
    for key in lists.keys() - {"attention_mask"}:
        labels = [token if keep else IGNORED for token, keep in zip(labels, lists[key], strict=True)]
    if 0 in lists.get("attention_mask", ()):
        # Stored rows have no padding, so what the mask hid from the model must go.
        kept = [place for place, seen in enumerate(lists["attention_mask"]) if seen]
        ids, labels = [ids[place] for place in kept], [labels[place] for place in kept]
    return Tokens(ids, labels if label is None else None, label)


def columns_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, BadRow):
        raise value.with_traceback(None)  # one object may stand for many rows
    if isinstance(value, list) and value and _is_turn(value[0]):
        return {"messages": value}
    raise BadRow(f"a row must be an object with named columns, not {describe(value)}")


def read_example(layout: Layout, row: Mapping[str, Any], task: Task) -> Example:
    if layout.unused:
        layout.unused.check(row)
    if layout.format == "tokens":
        return _tokens(layout, row)
    if layout.format == "preference":
        return _preference(layout, row)
    if task.rated:
        return _rated(layout, row)
    if "text" in layout.parts:
        label = as_label(layout.get(row, "label")) if "label" in layout.parts else None
        return Text(as_text(layout.get(row, "text"), "text"), label=label)
    if "messages" in layout.parts:
        return _conversation(layout, row, read_turns(layout.get(row, "messages"), layout.ignored))
    answer = _completion(layout, row)
    conversation = _conversation(layout, row, _prompt(layout, row) + answer)
    if task.chats:
        return conversation
    if len(conversation.turns) != 2 or conversation.tools or answer[0].reasoning or answer[0].calls:
        raise BadRow("`task: text` has no place for a system prompt, history, tools or reasoning. Use chat")
    if answer[0].untrained or not answer[0].trained:
        raise BadRow("`task: text` trains the whole completion, and this one is marked otherwise. Use chat")
    prompt, completion = (turn.content for turn in conversation.turns)
    return Text(prompt + completion, [(len(prompt), len(prompt) + len(completion))])
