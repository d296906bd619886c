"""Brings every spelling of a conversation into one: OpenAI's old and new, ShareGPT's, and content parts."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from nbfinetune.data.cells import as_text, describe, is_blank, is_missing, nested
from nbfinetune.data.rows import BadRow, how_to_ignore
from nbfinetune.recipe.data import normalized

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTENT = ("content", "value", "text", "refusal")
# Each key that says whether a turn or a part is trained, with the value that says yes.
_SWITCHES = {
    **dict.fromkeys(["weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight"], 1),
    **dict.fromkeys(["loss_mask", "step_loss_mask"], 1),
    "masked": 0,
}
_TURN_KEYS = {
    *("role", "from", "name", "tool_name", "tool_call_id", "tool_calls", "function_call"),
    *(*_CONTENT, *_REASONING, *_SWITCHES),
}
_PART_KEYS = {
    "type",
    "input_text",
    "output_text",
    "signature",
    "cache_control",
    *_CONTENT,
    *_REASONING,
    *_SWITCHES,
}
_CALL_KEYS = {"id", "name", "input", "arguments", "parameters", "function"}
_SAYS_NOTHING = {"type": "message", "status": "completed", "eot": True, "ipython": False, "prefix": False}
Ignored = frozenset[str]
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
    untrained: list[tuple[int, int]] = field(default_factory=list)
    """Stretches of the content that are not trained, counted back from its end: (-9, -4)."""

    def followed_by(self, later: "Turn") -> "Turn":
        """One turn with the texts and the calls of both."""
        content = joined(self.content, later.content)
        added = len(content) - len(self.content)
        earlier = self.untrained if self.trained or not later.trained else [(-len(self.content), 0)]
        return replace(
            later,
            content=content,
            reasoning=joined(self.reasoning, later.reasoning),
            calls=self.calls + later.calls,
            untrained=[(start - added, end - added) for start, end in earlier if start] + later.untrained,
        )


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def media_refused(kind: str, key: str | None = None) -> BadRow:
    fix = f". If the text does not need them, {how_to_ignore(key)}" if key else ""
    if key and not re.search("audio|wav|video|input_features", key, re.IGNORECASE):
        fix = f". If it has images, set `columns: {{image: {key}}}`{fix}"
    return BadRow(
        f"it holds media ({kind}) that cannot be trained on as it is. Audio and video are not supported{fix}"
    )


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


def _keys(value: dict[Any, Any], ignored: Ignored) -> dict[str, Any]:
    keys = {normalized(str(key)): item for key, item in value.items() if not is_missing(item)}
    return {key: item for key, item in keys.items() if key not in ignored}


def _check_keys(keys: dict[str, Any], known: set[str], what: str) -> None:
    for key, value in keys.items():
        if key not in known and not is_blank(value) and _SAYS_NOTHING.get(key) != value:
            raise BadRow(
                f"{what} has the key `{key[:40]}`, which is not known and may change what is trained. "
                f"If it does not, {how_to_ignore(key[:40])}"
            )


def _is_trained(keys: dict[str, Any], role: str) -> bool | None:
    """None if no key says."""
    said = []
    for key in sorted(keys.keys() & _SWITCHES.keys()):
        value = keys[key]
        if isinstance(value, str):
            value = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}.get(value.lower(), value)
        if value not in (0, 1):
            raise BadRow(
                f"`{key}` must be 0 or 1 (false or true), not {str(value)[:20]!r}. "
                f"To train as if it were not there, {how_to_ignore(key)}"
            )
        said.append(value == _SWITCHES[key])
        if said[-1] and role != "assistant":
            raise BadRow(
                f"`{key}` asks to train a {role} turn, and only the assistant's are trained. Remove it from "
                f"that turn, or to pass over it in all turns, {how_to_ignore(key)}"
            )
    return all(said) if said else None


def _add_parts(turn: Turn, parts: list[Any], ignored: Ignored) -> None:
    untrained = []
    for given in parts:
        part = _keys(given, ignored) if isinstance(given, dict) else {"text": given}
        kind = str(part.get("type") or next((key for key in part if key not in _SWITCHES), "text"))
        if any(word in kind for word in _MEDIA):
            raise media_refused(kind)
        start, trained = len(turn.content), _is_trained(part, turn.role)
        is_text = kind in ("text", "input_text", "output_text", "refusal")
        if is_text:
            turn.content += as_text(part.get("text", part.get("content", part.get(kind))), "text of a part")
        elif kind in ignored:
            continue
        elif kind in _REASONING:
            turn.reasoning += as_text(part.get(kind, part.get("text")), "reasoning")
        elif kind == "tool_use":
            turn.calls.append(_call(part))
        else:
            raise BadRow(f"a content part has the type {kind[:40]!r}, which cannot be written as text")
        _check_keys(part, _PART_KEYS | _CALL_KEYS if kind == "tool_use" else _PART_KEYS, "a content part")
        if turn.role == "assistant" and trained not in (None, turn.trained):
            if trained or not is_text:
                raise BadRow("only a part of text can be left out of a trained turn. Mark the whole turn")
            untrained.append((start, len(turn.content)))
    size = len(turn.content)
    turn.untrained = [(start - size, end - size) for start, end in untrained if start < end]
    if (
        untrained
        and sum(end - start for start, end in untrained) == size
        and not (turn.calls or turn.reasoning)
    ):
        turn.trained, turn.untrained = False, []


def _tool_result(value: Any) -> Any:
    parts = isinstance(value, list) and value and all(isinstance(p, dict) and "type" in p for p in value)
    if isinstance(value, dict | list) and not (parts and value[0]["type"] in ("text", "image_url", "image")):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value


def read_turn(message: Any, ignored: Ignored = frozenset()) -> Turn:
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
    message = _keys(message, ignored)
    spelt = str(message.get("role", message.get("from", ""))).strip().lower()
    if spelt not in _ROLES:
        found = f"the role {spelt[:40]!r}" if spelt else "no role"
        raise BadRow(f"a turn has {found}. The roles are system, user, assistant and tool")
    if media := next((key for key in _MEDIA_KEYS if message.get(key)), None):
        raise media_refused(media, media)
    _check_keys(message, _TURN_KEYS, "a turn")
    role = _ROLES[spelt]
    turn = Turn(role, "", trained=_is_trained(message, role) is not False or role != "assistant")
    content = next((message[key] for key in _CONTENT if key in message), None)
    if spelt == "function_call":
        turn.calls, content = _calls(content), None
    turn.calls += _calls(message.get("tool_calls")) + _calls(message.get("function_call"))
    turn.reasoning = next((as_text(message[key], key) for key in _REASONING if message.get(key)), "")
    content = _tool_result(content) if turn.role == "tool" else content
    if isinstance(content, list):
        _add_parts(turn, content, ignored)
    elif content is not None or not turn.calls:
        turn.content = as_text(content, f"{turn.role}'s content")
    if turn.role != "assistant" and (turn.calls or turn.reasoning):
        raise BadRow(f"a {turn.role} turn has tool calls or reasoning, which only the assistant can have")
    turn.name = as_text(name, "name") if (name := message.get("name") or message.get("tool_name")) else None
    turn.call_id = as_text(message["tool_call_id"], "id") if message.get("tool_call_id") else None
    return turn


def read_turns(value: Any, ignored: Ignored = frozenset()) -> list[Turn]:
    value = nested(value, "messages")
    if not isinstance(value, list):
        raise BadRow(f"the messages must be a list of turns, not {describe(value)}")
    turns: list[Turn] = []
    for turn in (read_turn(message, ignored) for message in value):
        if not (turn.calls and turns and turns[-1].role == "assistant"):
            turns.append(turn)
        elif turns[-1].trained != turn.trained and (
            turns[-1].trained or turns[-1].calls or turns[-1].reasoning
        ):
            raise BadRow(
                "a tool call and the assistant's turn before it are one turn. Train both, or neither"
            )
        else:  # as two turns, the model would learn to stop before it calls
            turns[-1] = turns[-1].followed_by(turn)
    return turns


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
