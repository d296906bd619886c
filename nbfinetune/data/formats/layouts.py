"""Works out from a row's column names which column plays which part."""

import difflib
import string
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nbfinetune.data.cells import as_lines
from nbfinetune.data.formats.unused import UnusedColumns, check_beside_prompt, check_names
from nbfinetune.data.rows import BadRow
from nbfinetune.recipe.data import Source, normalized
from nbfinetune.recipe.tasks import TASKS

MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
_MESSAGES = ("messages", "conversations", "conversation")
_PAIRS = (
    *[("alpaca", "instruction", answer) for answer in ("output", "response")],
    *[("prompt_completion", "prompt", answer) for answer in ("completion", "response", "answer", "output")],
    *[("question_answer", "question", answer) for answer in ("answer", "response")],
    ("question_answer", "query", "response"),
    ("question_answer", "problem", "solution"),
    ("prompt_completion", "input", "output"),
    ("prompt_completion", "user", "assistant"),
)
_PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
_CHAT_EXTRAS = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
_PAIR_EXTRAS = {**_CHAT_EXTRAS, "history": ("history",), "reasoning": ("reasoning", "reasoning_content")}
_PROMPT_PARTS = ("prompt", "messages", "input", "system", "history")
_PROMPT_NAMES = (*_MESSAGES, "question", "problem", "instruction", "query")
_REJECTED = ("rejected_response", "rejected_messages")
_RATING_NAMES = ("label", "kto_tag")
_USUAL_NAMES = {
    "prompt": ("prompt", "instruction", "question", *_MESSAGES, "input"),
    "completion": ("completion", "output", "response", "answer"),
    "text": ("text", "sentence"),
    "label": ("label", "labels"),
}
# The formats that `columns` can describe, with the parts that each needs and those that it can take.
_BY_PARTS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "preference": (("chosen", "rejected"), ("prompt", "messages", "input", "system", "tools", "history")),
    "tokens": (("input_ids",), ("labels", "label")),
    "messages": (("messages",), ("system", "tools")),
    "prompt_completion": (("prompt", "completion"), ("input", *_PAIR_EXTRAS)),
    "text": (("text",), ()),
    "text_label": (("text", "label"), ()),
}
_TASKS = {
    "preference": ("prefer",),
    "tokens": ("text", "chat"),
    "messages": ("chat",),
    "sharegpt": ("chat",),
    "text": ("text",),
    "text_label": ("classify",),
}


@dataclass(frozen=True)
class Pattern:
    """A format string: pairs of literal text and the column that follows it. Nothing is evaluated."""

    pieces: tuple[tuple[str, str | None], ...]

    def fill(self, row: Mapping[str, Any]) -> str:
        """Empty if all its columns are: the fixed words alone are no prompt or answer."""
        cells = {c: "" if row[c] is None else as_lines(row[c], c) for c in self.columns}
        if cells and not any(map(str.strip, cells.values())):
            return ""
        return "".join(text + ("" if column is None else cells[column]) for text, column in self.pieces)

    @property
    def columns(self) -> list[str]:
        return [column for _, column in self.pieces if column is not None]


@dataclass(frozen=True)
class Layout:
    format: str
    parts: dict[str, str | Pattern]
    unused: UnusedColumns | None = None
    ignored: frozenset[str] = frozenset()
    """The recipe's `ignore`, normalized."""
    input_heading: str = ""
    """What the chat template expects before an Alpaca row's input."""

    @property
    def tasks(self) -> tuple[str, ...]:
        """What such rows can teach, the usual one first."""
        if "label" in self.parts:
            return ("kto",) if self.parts.keys() & {"messages", "completion"} else ("classify",)
        return _TASKS.get(self.format, ("chat", "text"))

    def get(self, row: Mapping[str, Any], part: str) -> Any:
        column = self.parts.get(part)
        return column.fill(row) if isinstance(column, Pattern) else None if column is None else row[column]

    def __str__(self) -> str:
        parts = [f"{part}: {column}" for part, column in self.parts.items()]
        return f"{{{', '.join(parts)}}}"


class _Columns:
    """A row's column names, found whatever their letter case and the spaces around them."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)

    def find(self, *wanted: str) -> str | None:
        for name in wanted:
            if name in self.names:
                return name
            alike = [own for own in self.names if normalized(own) == normalized(name)]
            if len(alike) > 1:
                raise BadRow(f"both {alike[0]!r} and {alike[1]!r} could be {name}. Name one in `columns:`")
            if alike:
                return alike[0]
        return None

    def parts(self, **wanted: tuple[str, ...]) -> dict[str, str | Pattern]:
        return {part: name for part, names in wanted.items() if (name := self.find(*names))}

    def require(self, name: str, part: str) -> str:
        if found := self.find(name):
            return found
        close = difflib.get_close_matches(name, self.names, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The columns are {self}."
        raise BadRow(f"there is no column {name!r} for the {part}. {hint}")

    def __str__(self) -> str:
        return ", ".join(name[:40] for name in self.names[:30]) or "none"


def _column_or_pattern(part: str, text: str, columns: _Columns) -> str | Pattern:
    constant = part == "system" and " " in text
    if columns.find(text) or not (constant or "{" in text):
        return columns.require(text, part)
    try:
        fields = list(string.Formatter().parse(text))
    except ValueError as error:
        raise BadRow(f"the {part}'s format string is wrong: {error}. Write a brace as {{{{ or }}}}") from None
    pieces = []
    for literal, name, spec, conversion in fields:
        whole = f"{name}{f'!{conversion}' if conversion else ''}{f':{spec}' if spec else ''}"
        pieces.append((literal, None if name is None else columns.require(whole, part)))
    return Pattern(tuple(pieces))


def _from_mapping(mapping: Mapping[str, str], columns: _Columns, task: str | None) -> Layout | None:
    """None if the user named only parts that go with several formats, such as the system prompt."""
    parts = {part: _column_or_pattern(part, text, columns) for part, text in mapping.items()}
    if parts.keys() <= _CHAT_EXTRAS.keys():
        return None
    fitting = [
        name
        for name, (needed, optional) in _BY_PARTS.items()
        if parts.keys() <= {*needed, *optional}
        and parts.keys() & set(needed)
        and not (name == "text" and task and TASKS[task].classifies)
    ]
    if not fitting:
        raise BadRow(
            f"`columns` names {' and '.join(parts)}, which make no example together. "
            "Give prompt and completion, or messages, or text, or text and label"
        )
    needed, optional = _BY_PARTS[fitting[0]]
    for part in (*needed, *(part for part in optional if part not in ("input", "reasoning", "messages"))):
        names = _USUAL_NAMES.get(part) or _PAIR_EXTRAS.get(part) or (part,)
        if part in parts or (part == "label" and fitting[0] == "tokens"):
            continue
        if (found := columns.find(*names)) and found not in parts.values():
            parts[part] = found
        elif part in needed:
            raise BadRow(f"`columns` must also say which is the {part}. The columns are {columns}")
    return Layout(fitting[0], parts)


def _as_pair(layout: Layout, rejected: str) -> Layout:
    """An example with a rejected answer beside it is a preference, and its own answer is the chosen."""
    if layout.format == "preference":
        return layout
    answer = "messages" if "messages" in layout.parts else "completion"
    parts = {"chosen" if part == answer else part: name for part, name in layout.parts.items()}
    return Layout(
        "preference", {p: name for p, name in parts.items() if p != "reasoning"} | {"rejected": rejected}
    )


def _readings(columns: _Columns, task: str | None = None) -> list[Layout]:
    find, parts = columns.find, columns.parts
    if find("input_ids"):
        answer = parts(labels=("labels",)) or parts(label=("label",))
        return [Layout("tokens", {**parts(input_ids=("input_ids",)), **answer})]
    found = []
    for chosen, other in _PREFERENCES:
        if find(chosen) and find(other):
            asked = parts(prompt=_USUAL_NAMES["prompt"], history=("history",), **_CHAT_EXTRAS)
            extra = parts(input=("input",)) if asked.get("prompt") != find("input") else {}
            found.append(Layout("preference", asked | extra | parts(chosen=(chosen,), rejected=(other,))))
    for name in _MESSAGES:
        if find(name) and not (found and found[0].parts.get("prompt") == find(name)):
            spelling = "sharegpt" if name == "conversations" else "messages"
            found.append(Layout(spelling, parts(messages=(name,), **_CHAT_EXTRAS)))
    for name, prompt, completion in _PAIRS:
        if find(prompt) and find(completion) and not (prompt == "input" and find("instruction")):
            extra = parts(input=("input", "context")) if name == "alpaca" else {}
            found.append(
                Layout(name, parts(prompt=(prompt,), completion=(completion,), **_PAIR_EXTRAS) | extra)
            )
    if (rejected := find(*_REJECTED)) and (task is None or TASKS[task].paired):
        found = [_as_pair(one, rejected) for one in found]
    if len(labelled := parts(text=_USUAL_NAMES["text"], label=_USUAL_NAMES["label"])) == 2:
        found.append(Layout("text_label", labelled))
    if find("text"):
        found.append(Layout("text", parts(text=("text",))))
    return found


def _imitates_chats(task: str | None) -> bool:
    return task is not None and TASKS[task].chats and TASKS[task].imitates


def _with_rating(layout: Layout, name: str | None, columns: _Columns) -> Layout:
    """Adds the column that says whether the answer is desirable, if the rows are conversations."""
    if not _imitates_chats(layout.tasks[0]):
        return layout
    found = [columns.require(name, "label")] if name else list(filter(None, map(columns.find, _RATING_NAMES)))
    if len(found) > 1:
        raise BadRow(f"both {found[0]!r} and {found[1]!r} could be the label. Name one in `columns:`")
    if not found:
        raise BadRow(
            "`task: kto` needs a `label` column that says whether the answer is desirable (true or false). "
            f"If it has another name, set `columns: {{label: NAME}}`. The columns are {columns}"
        )
    return Layout(layout.format, layout.parts | {"label": found[0]})


def _without_label(mapping: Mapping[str, str]) -> dict[str, str]:
    return {part: name for part, name in mapping.items() if part != "label"}


def _reading(columns: _Columns, mapping: Mapping[str, str], task: str | None) -> tuple[Layout, bool]:
    """With whether the user gave it. A label beside an answer is KTO's only if the task or `columns` says."""
    named = "label" in mapping and mapping.keys() & {"messages", "prompt", "completion"}
    if (named or (task and TASKS[task].rated)) and not mapping.keys() & {"text", "input_ids", "chosen"}:
        layout, given = _reading(columns, _without_label(mapping), "chat")
        return _with_rating(layout, mapping.get("label"), columns), given
    mapped = _from_mapping(mapping, columns, task)
    return mapped or _recognised(columns, mapping, task), bool(mapped)


def recognise(names: Iterable[str], source: Source, task: str | None) -> Layout:
    """The one way to read rows of the source that have these columns."""
    ignored = frozenset(map(normalized, source.ignore))
    columns = _Columns(name for name in names if normalized(name) not in ignored)
    layout, explicit = _reading(columns, source.columns, task)
    used = {
        n for part in layout.parts.values() for n in (part.columns if isinstance(part, Pattern) else [part])
    }
    if layout.format == "tokens":
        used.update(MASKS)
    unused = [name for name in columns.names if name not in used]
    if not explicit:
        settled = _REJECTED if _imitates_chats(task) else ()
        check_names(layout.format, layout.parts, [name for name in unused if name not in settled])
    return replace(layout, unused=UnusedColumns(unused, TASKS[layout.tasks[0]], explicit), ignored=ignored)


def recognise_prompt(names: Iterable[str], source: Source, taken: Iterable[str], optional: bool) -> Layout:
    """For GRPO. The user's functions name the columns in `taken`. An environment makes it `optional`."""
    ignored = frozenset(map(normalized, source.ignore))
    columns = _Columns(name for name in names if normalized(name) not in ignored)
    for part in (part for part in source.columns if part not in _PROMPT_PARTS):
        raise BadRow(
            f"`columns` names the {part}, but for GRPO a row is only a prompt. Remove `{part}`: a reward "
            "function gets any column by its own name"
        )
    parts = {part: _column_or_pattern(part, text, columns) for part, text in source.columns.items()}
    if not (explicit := bool(parts.keys() & {"prompt", "messages"})):
        found = list(filter(None, map(columns.find, ["prompt"] if columns.find("prompt") else _PROMPT_NAMES)))
        if len(found) > 1 or not (found or optional):
            raise BadRow(
                f"it is not clear which of its columns ({columns}) is the prompt. Say so under `data:`, "
                f"such as `columns: {{prompt: {(found or columns.names or ['A'])[0]}}}`"
            )
        for name in found:
            parts["messages" if normalized(name) in _MESSAGES else "prompt"] = name
            if normalized(name) == "instruction":
                parts = columns.parts(input=("input", "context")) | parts
    parts = columns.parts(system=_CHAT_EXTRAS["system"], history=("history",)) | parts
    used = {n for part in parts.values() for n in (part.columns if isinstance(part, Pattern) else [part])}
    taken = set(map(normalized, taken))
    unused = [name for name in columns.names if name not in used and normalized(name) not in taken]
    if not explicit and "prompt" in parts:
        check_beside_prompt(str(parts["prompt"]), unused)
    return Layout("prompts", parts, UnusedColumns(unused, TASKS["grpo"], explicit), ignored)


def _recognised(columns: _Columns, mapping: Mapping[str, str], task: str | None) -> Layout:
    found = _readings(columns, task)
    found = (
        [one for one in found if task == one.tasks[0]] or [one for one in found if task in one.tasks] or found
    )
    if [one.format for one in found] == ["text_label", "text"]:
        del found[1]
    if not found:
        raise BadRow(
            f"its columns ({columns}) are not a known format. Say which is which under `data:`, such as "
            "`columns: {prompt: A, completion: B}` or `columns: {text: A, label: B}`. If a table's header "
            "is missing, name its columns: `column_names: [prompt, completion]`"
        )
    if len(found) > 1:
        choices = " or ".join(f"`columns: {one}`" for one in found)
        raise BadRow(f"its columns can be read in more than one way. Choose {choices}")
    (layout,) = found
    extras = {part: _column_or_pattern(part, text, columns) for part, text in mapping.items()}
    if extras and not TASKS[layout.tasks[0]].chats:
        raise BadRow(f"`columns` names {' and '.join(extras)}, but the rows are not conversations")
    return Layout(layout.format, layout.parts | extras)


def reads_as_header(cells: list[str], mapping: Mapping[str, str]) -> bool:
    columns = _Columns(cell.strip() for cell in cells if len(cell) < 200)
    for parts in [mapping] if "text" in mapping else [mapping, _without_label(mapping)]:
        with suppress(BadRow):
            if _from_mapping(parts, columns, None) or _readings(columns):
                return True
    only_a_prompt = "prompt" in mapping and mapping.keys() <= {*_PROMPT_PARTS}  # as for GRPO
    return only_a_prompt and normalized(mapping["prompt"]) in map(normalized, columns.names)
