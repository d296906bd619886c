"""Stops at a column that an example does not use, but that may change what the row means."""

import re
from collections.abc import Mapping
from typing import Any

from nbfinetune.data.cells import is_blank, number
from nbfinetune.data.formats.messages import media_refused
from nbfinetune.data.rows import BadRow, how_to_ignore, listed
from nbfinetune.recipe.data import normalized
from nbfinetune.recipe.tasks import Task

_MEDIA_WORD = re.compile(
    r"(^|_)((image|img|photo|picture|screenshot|audio|wav|video)s?\d*|pixel_values|input_features)($|_)"
)
_MEDIA_FILE = re.compile(
    r"^data:(image|audio|video)/|\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)$",
    re.I,
)
# An answer depends on such a column, and only the user knows where it belongs.
_BESIDE_A_PROMPT = re.compile(
    r"input|instructions?|contexts?|passages?|documents|evidence|choices|options|schema|table|labels"
    r"|system(_prompt|_message|_instruction)?|history|tool_calls|chat_template_kwargs|enable_thinking"
    r"|reasoning(_content|_effort)?|thinking|thoughts?|rationale|cot|chain_of_thought"
    r"|completion|response|output|rewards?|ratings?|verdict|feedback|mask|loss_mask"
    r"|(.*_)?(rejected|negative|dispreferred)(_.*)?"
)
_PART_OF_A_PROMPT = re.compile(
    r"input|instructions?|contexts?|passages?|documents|choices|options|schema|table"
)
_BESIDE_A_TEXT = re.compile(
    r"title|subject|question|query|context|premise|hypothesis|aspect|target|text_pair|(text|sentence)_?[2b]"
)
_BESIDE_TOKENS = re.compile(r"(?!attention_|completion_|assistant_|loss_).*masks?|position_ids|seq_lengths")
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|index|uuid|hash|url|date|timestamp|path|length|count)|meta(data)?|source|file_?name"
    r"|unnamed:_\d+|__index_level_\d+__"
)
_LIKE_A_LABEL = re.compile(r".*(label|class|category|target|sentiment|topic|intent|score|rating|stars).*")
_VERDICT = re.compile(
    r"label|kto_tag|score|reward|rating|(is_)?(correct|good|desirable|accepted|approved|valid)|thumbs_up"
)
_TRAINS = re.compile(r"(sample_|loss_)?weight|loss_scale|train|trainable")
_SKIPS = re.compile(r"masked|skip|excluded?|rejected")
_NO = {"false", "no", "bad", "wrong", "incorrect", "rejected", "undesirable", "thumbs_down"}
_YES = {"true", "yes"}


def _name(column: str) -> str:
    return normalized(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column))


def _first(pattern: re.Pattern[str], columns: list[str]) -> str | None:
    return next((column for column in columns if pattern.fullmatch(_name(column))), None)


def check_names(format: str, parts: Mapping[str, Any], unused: list[str]) -> None:
    """For a reading that was recognised, not one that the user gave."""
    if format == "text":
        if others := [name for name in unused if not _BOOKKEEPING.fullmatch(_name(name))]:
            text, label = parts["text"], _first(_LIKE_A_LABEL, others) or others[-1]
            raise BadRow(
                f"beside the text it has the columns {listed(others)}, so it can be read in more than one "
                f"way. To predict one of them, choose, say, `columns: {{text: {text}, label: {label}}}`. "
                f"To train on the text alone, choose `columns: {{text: {text}}}`"
            )
        return
    pattern = {"text_label": _BESIDE_A_TEXT, "tokens": _BESIDE_TOKENS}.get(format, _BESIDE_A_PROMPT)
    if format == "preference":  # sets of pairs keep the scores and sources of each side
        unused = [name for name in unused if not re.search("rejected|negative|rating|label", _name(name))]
    elif "label" in parts:  # KTO's label is often made from a score
        unused = [name for name in unused if not re.fullmatch("ratings?|rewards?", _name(name))]
    if other := _first(pattern, unused):
        main = "text" if "text" in parts else "prompt" if "completion" in parts else None
        joined = {**parts, main: _with(parts[main], other)} if main else {}
        way = f"`columns: {{{', '.join(f'{part}: {name}' for part, name in joined.items())}}}`"
        raise _may_belong(other, way if main else "a `formatting_func`")


def check_beside_prompt(prompt: str, unused: list[str]) -> None:
    """For GRPO, where most other columns are for the reward functions."""
    if other := _first(_PART_OF_A_PROMPT, unused):
        raise _may_belong(other, f"`columns: {{prompt: {_with(prompt, other)}}}`")


def _with(main: str, other: str) -> str:
    """A format string for both columns. Choices follow their question, and anything else comes first."""
    if _name(other) in ("choices", "options"):
        return rf'"{{{main}}}\n{{{other}}}"'
    return f'"{{{other}}} {{{main}}}"'


def _may_belong(column: str, way: str) -> BadRow:
    return BadRow(
        f"the column {column!r} may or may not belong to the example. To use it, give {way}. "
        f"To leave it out, {how_to_ignore(column)}"
    )


class UnusedColumns:
    """The columns that a reading leaves out. Their values are checked in each row."""

    def __init__(self, names: list[str], task: Task, explicit: bool) -> None:
        """`task` is the reading's usual one, and `explicit` whether the user gave the reading."""
        self.names, answers = names, task.chats and task.imitates
        misses_media = not explicit or task.chats
        weighed = task.chats and not task.paired
        self._media = {name: bool(_MEDIA_WORD.search(_name(name))) for name in names if misses_media}
        self._labels = [name for name in names if answers and not explicit and _name(name) == "label"]
        self._verdicts = [name for name in names if answers and _VERDICT.fullmatch(_name(name))]
        self._weights = [name for name in names if weighed and _TRAINS.fullmatch(_name(name))]
        self._skips = [name for name in names if weighed and _SKIPS.fullmatch(_name(name))]

    def check(self, row: Mapping[str, Any]) -> None:
        for name, by_name in self._media.items():
            if (by_name and not is_blank(row[name]) and _as_number(row[name]) != 0) or _is_media(row[name]):
                raise media_refused(f"the column {name}", name)
        for name in self._labels:
            if not is_blank(row[name]) and _as_number(row[name]) not in (-1, 0, 1):
                raise _may_belong(name, "`columns` or a `formatting_func`")
        for name in self._verdicts:
            if (value := _as_number(row[name])) is not None and value <= 0:
                named = "" if _name(name) in ("label", "kto_tag") else f" and `columns: {{label: {name}}}`"
                raise BadRow(
                    f"its `{name}` is {str(row[name]).lower()}. That column marks good and bad answers, and "
                    f"a bad one must not be imitated. To learn from both kinds, set `task: kto`{named}. "
                    f"If the column means something else, {how_to_ignore(name)}"
                )
        for names, neutral in ((self._weights, 1), (self._skips, 0)):
            for name in names:
                if _as_number(row[name]) not in (None, neutral):
                    raise BadRow(
                        f"its `{name}` is {str(row[name]).lower()}, but every row is trained, with one "
                        f"weight. If the column means something else, {how_to_ignore(name)}"
                    )


def _as_number(value: Any) -> float | None:
    word = value.strip().lower() if isinstance(value, str) and len(value) < 20 else None
    return 0 if word in _NO else 1 if word in _YES else number(value)


def _is_media(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, dict):
        return "sampling_rate" in value or {"bytes", "path"} <= value.keys()
    return isinstance(value, str) and bool(_MEDIA_FILE.search(value if len(value) < 500 else value[:12]))
