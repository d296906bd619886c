"""One field of the panel: a control for a recipe's key, and the place for its error."""

import json
import typing
from collections.abc import Callable
from functools import cached_property
from typing import Any

import ipywidgets as widgets

from nbfinetune.errors import InputError
from nbfinetune.notebook.parts import alert, box, part
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import parse_yaml
from nbfinetune.recipe.messages import all_keys

_KEYS = dict(all_keys(Recipe))


def typed(text: str) -> Any:
    """What YAML makes of a field's text. Anything odd stays text, for the recipe to refuse by its key."""
    try:
        return parse_yaml(text)
    except InputError:
        return text


def lines(text: str) -> list[str] | None:
    return [line.strip() for line in text.splitlines() if line.strip()] or None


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
        about = _KEYS.get(key) or _KEYS[key.rpartition(".")[0]]
        traits = {"description": label, "tooltip": f"{key}: {about.description}", **traits}
        if typing.get_origin(about.annotation) is typing.Literal or about.annotation is bool:
            values = typing.get_args(about.annotation) or (False, True)
            options = {_as_text(value): "" if value == about.default else value for value in values}
            return cls(part(widgets.Dropdown, options=options, value="", **traits), key)
        default = "automatic" if about.default is None else str(about.default).removesuffix(".0")
        kind = widgets.Textarea if read is lines else widgets.Combobox if read is str else widgets.Text
        return cls(part(kind, **{"placeholder": default, **traits}), key, read)

    @property
    def value(self) -> Any:
        return self._read(self.control.value.strip()) if self._read else self.control.value

    def show(self, value: Any) -> None:
        if self._read is lines and isinstance(value, list):
            self.control.value = "\n".join(_as_text(line).replace("\n", " ") for line in value)
        elif self._read:
            self.control.value = _as_text(value)
        else:
            self.control.value = value if value in list(self.control.options.values()) else ""

    @cached_property
    def _error_box(self) -> widgets.HTML:
        """Most fields never need one."""
        self.box.children += (made := part(widgets.HTML),)
        return made

    def complain(self, text: str) -> None:
        if text == self.error:
            return
        self.error, self._error_box.value = text, alert(text)
        (self.box.add_class if text else self.box.remove_class)("nbf-wrong")
