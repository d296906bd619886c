"""One field of the panel: a control for a recipe's key, and the place for its error."""

import json
import re
import typing
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import ipywidgets as widgets

from nbfinetune.errors import InputError
from nbfinetune.notebook.controls import alert, box, make_widget
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.grpo import GrpoSettings
from nbfinetune.recipe.load import parse_yaml
from nbfinetune.recipe.messages import all_keys

_KEYS = dict(all_keys(Recipe))
_GRPO_KEYS = dict(all_keys(GrpoSettings, "train."))
_FIELD_OF = {"data": "data.source", "samples": "samples.prompts"}


def typed(text: str) -> Any:
    """What YAML makes of a field's text. Anything odd stays text, for the recipe to refuse by its key."""
    try:
        return parse_yaml(text)
    except InputError:
        return text


def lines(text: str) -> list[str] | None:
    return [line.strip() for line in text.splitlines() if line.strip()] or None


def functions(text: str) -> Any:
    """`$a`, `$a, $b`, or with weights `$a: 1, $b: 0.5`."""
    if text[:1] in "[{":
        return typed(text)
    return typed(f"{{{text}}}" if ": " in text else f"[{text}]" if "," in text else text)


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Field:
    def __init__(self, control: Any, key: str = "", read: Callable[[str], Any] | None = None) -> None:
        """`read` turns the control's text into the key's value."""
        self.control, self.key, self._read = control, key, read
        self.error = ""
        self.box = box("nbf-field", control)

    @classmethod
    def of(cls, key: str, label: str, read: Callable[[str], Any] = typed, **traits: Any) -> "Field":
        """A list for a key with fixed values, and otherwise text, with the default in grey."""
        about = _KEYS.get(key) or _GRPO_KEYS.get(key) or _KEYS[key.rpartition(".")[0]]
        traits = {"description": label, "tooltip": f"{key}: {about.description}", **traits}
        if typing.get_origin(about.annotation) is typing.Literal or about.annotation is bool:
            values = typing.get_args(about.annotation) or (False, True)
            options = {_as_text(value): "" if value == about.default else value for value in values}
            return cls(make_widget(widgets.Dropdown, options=options, value="", **traits), key)
        default = "automatic" if about.default is None else str(about.default).removesuffix(".0")
        kind = (
            widgets.Textarea
            if read is lines
            else widgets.Combobox
            if read in (str, functions)
            else widgets.Text
        )
        return cls(make_widget(kind, **{"placeholder": default, **traits}), key, read)

    @property
    def value(self) -> Any:
        return self._read(self.control.value.strip()) if self._read else self.control.value

    def show(self, value: Any) -> None:
        if self._read is lines and isinstance(value, list):
            self.control.value = "\n".join(_as_text(line).replace("\n", " ") for line in value)
        elif self._read is functions and isinstance(value, list | dict):
            weights = (
                [f": {weight}" for weight in value.values()] if isinstance(value, dict) else [""] * len(value)
            )
            self.control.value = ", ".join(
                f"{name}{weight}" for name, weight in zip(value, weights, strict=True)
            )
        elif self._read:
            self.control.value = _as_text(value)
        else:
            self.control.value = value if value in list(self.control.options.values()) else ""

    @cached_property
    def _error_box(self) -> widgets.HTML:
        """Most fields never need one."""
        self.box.children += (made := make_widget(widgets.HTML),)
        return made

    def show_error(self, text: str) -> None:
        if text == self.error:
            return
        self.error, self._error_box.value = text, alert(text)
        (self.box.add_class if text else self.box.remove_class)("nbf-wrong")


def _about_columns(problem: str) -> str | None:
    """An error that `columns:` would mend, in the words of the panel's fields."""
    if "`columns" not in problem:
        return None

    def fields(found: re.Match[str]) -> str:
        pairs = re.findall(r'(\w+): ("[^"]*"|[^,]*)', found[1])
        return " and ".join(f"{name.strip(chr(34))} in {role.title()} column" for role, name in pairs)

    ask = "Below, choose a Prompt and a Completion column, or for a classifier a Text and a Label column."
    problem = re.sub(r"Say which is which under `data:`.*", ask, problem.removeprefix("data: "))
    return re.sub(r"`columns:?`", "the fields below", re.sub(r"`columns: \{(.*?)\}`", fields, problem))


def place_errors(fields: Mapping[str, Field], problems: str) -> str:
    """Puts each line beside the field whose key it starts with, and returns the lines that have none."""
    beside: dict[str, list[str]] = {key: [] for key in ["", *fields]}
    key = ""
    for line in problems.splitlines():
        if about_columns := _about_columns(line):
            key, line = "data.columns", about_columns
        elif named := re.match(r"([a-z_][\w.]*): (.*)", line):
            key = _FIELD_OF.get(named[1], named[1])
            key = key if key in fields else ""
            line = named[2] if key else line
        beside[key].append(line)
    for key, field in fields.items():
        field.show_error("\n".join(beside[key]))
    return "\n".join(beside[""])
