"""Brings every spelling of a conversation into one: OpenAI's old and new, ShareGPT's, and content parts."""

import json
from dataclasses import dataclass, field
from typing import Any

from nbfinetune.data.cells import as_text, describe, is_missing, nested
from nbfinetune.data.rows import BadRow

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_SWITCHES = ("weight", "train", "training", "loss")
_MEDIA = ("image", "audio", "video", "file", "document")
_MEDIA_KEYS = ("images", "image", "audio")


@dataclass(slots=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(slots=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    trained: bool = True
    """Counts only for the assistant."""
    name: str | None = None
    call_id: str | None = None
    """Of the call that a tool's turn answers."""


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)


def media_refused(kind: str) -> BadRow:
    return BadRow(f"it holds media ({kind}). Only text can be trained on: remove the images and audio")


def _call(value: Any) -> Call:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise BadRow("a tool call has no name")
    given = next((function[key] for key in ("arguments", "parameters", "input") if key in function), None)
    what = f"arguments of {function['name']}"
    arguments = nested(nested(given, what), what)  # some exports have encoded them twice already
    if not isinstance(arguments, dict | None):
        raise BadRow(f"the {what} must be a JSON object, not {describe(arguments)}")
    return Call(function["name"], arguments or {}, as_text(value["id"], "id") if value.get("id") else None)


def _calls(value: Any) -> list[Call]:
    value = nested(value, "tool call")
    return [_call(item) for item in (value if isinstance(value, list) else [value] if value else [])]


def _add_parts(turn: Turn, parts: list[Any]) -> None:
    for part in parts:
        kind = str(part.get("type") or next(iter(part), "")) if isinstance(part, dict) else "text"
        if any(word in kind for word in _MEDIA):
            raise media_refused(kind)
        if not isinstance(part, dict):
            turn.content += as_text(part, "content")
        elif kind in ("text", "input_text", "output_text", "refusal"):
            turn.content += as_text(part.get("text", part.get("content", part.get(kind))), "text of a part")
        elif kind in _REASONING:
            turn.reasoning += as_text(part.get(kind, part.get("text")), "reasoning")
        elif kind == "tool_use":
            turn.calls.append(_call(part))
        else:
            raise BadRow(f"a content part has the type {kind[:40]!r}, which cannot be written as text")


def _is_trained(message: dict[str, Any]) -> bool:
    for key in _SWITCHES:
        if (value := message.get(key)) is not None:
            if value not in (0, 1):
                raise BadRow(f"a turn's `{key}` must be 0 or 1 (false or true), not {str(value)[:20]!r}")
            return bool(value)
    return True


def _tool_result(value: Any) -> Any:
    parts = isinstance(value, list) and value and all(isinstance(p, dict) and "type" in p for p in value)
    if isinstance(value, dict | list) and not (parts and value[0]["type"] in ("text", "image_url", "image")):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value


def read_turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        message = nested(message, "turn") if isinstance(message, str) and message[:1] == "{" else message
        if not isinstance(message, dict):
            raise BadRow(f"a turn must be an object with a role and content, not {describe(message)}")
    if (
        len(message) == 2
        and type(message.get("content")) is str
        and message.get("role") in ("user", "assistant")
    ):
        return Turn(message["role"], as_text(message["content"], "content"))
    message = {str(key).lower(): value for key, value in message.items() if not is_missing(value)}
    spelt = str(message.get("role", message.get("from", ""))).strip().lower()
    if spelt not in _ROLES:
        found = f"the role {spelt[:40]!r}" if spelt else "no role"
        raise BadRow(f"a turn has {found}. The roles are system, user, assistant and tool")
    if media := next((key for key in _MEDIA_KEYS if message.get(key)), None):
        raise media_refused(media)
    turn = Turn(_ROLES[spelt], "", trained=_is_trained(message))
    content = next((message[key] for key in ("content", "value", "text", "refusal") if key in message), None)
    if spelt == "function_call":
        turn.calls, content = _calls(content), None
    turn.calls += _calls(message.get("tool_calls")) + _calls(message.get("function_call"))
    turn.reasoning = next((as_text(message[key], key) for key in _REASONING if message.get(key)), "")
    content = _tool_result(content) if turn.role == "tool" else content
    if isinstance(content, list):
        _add_parts(turn, content)
    elif content is not None or not turn.calls:
        turn.content = as_text(content, f"{turn.role}'s content")
    if turn.role != "assistant" and (turn.calls or turn.reasoning):
        raise BadRow(f"a {turn.role} turn has tool calls or reasoning, which only the assistant can have")
    turn.name = as_text(message["name"], "name") if message.get("name") else None
    turn.call_id = as_text(message["tool_call_id"], "id") if message.get("tool_call_id") else None
    return turn


def read_turns(value: Any) -> list[Turn]:
    value = nested(value, "messages")
    if not isinstance(value, list):
        raise BadRow(f"the messages must be a list of turns, not {describe(value)}")
    return [read_turn(message) for message in value]


def read_tools(value: Any) -> list[dict[str, Any]]:
    value = nested(value, "tools")
    tools = []
    for item in value if isinstance(value, list) else [value] if value else []:
        tool = nested(item, "tools")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow("a tool has no name. Describe each as a function with a name and parameters")
        if "function" not in tool:
            function = {key: item for key, item in function.items() if (key, item) != ("type", "function")}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return tools
