"""`$name` in a recipe: a value from the notebook."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe.data import Source

_NAME = re.compile(r"\$([^\W\d]\w*)")
_ESCAPED = re.compile(r"\$\$+[^\W\d]\w*")
_EXPRESSION = re.compile(r"\$[^\W\d]\w*[.\[(]\S*")


def with_values(keys: Mapping[str, Any], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `keys` in which each value that is all `$name` is that variable. `$$name` is the text."""
    filled = {key: _fill(value, namespace, key) for key, value in keys.items()}
    data = filled.get("data")
    # A dict of columns is a source and not the `data:` section.
    if isinstance(keys.get("data"), str) and isinstance(data, Mapping) and "source" not in data:
        filled["data"] = {"source": data}
    return filled


def _fill(value: Any, namespace: Mapping[str, Any], key: str) -> Any:
    if isinstance(value, dict) and key == "reward":  # {$function: weight}
        return {_fill(name, namespace, key): _fill(item, namespace, key) for name, item in value.items()}
    if isinstance(value, dict):
        return {name: _fill(item, namespace, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_fill(item, namespace, key) for item in value]
    if not isinstance(value, str):
        return value
    if _ESCAPED.fullmatch(value):
        return value[1:]
    if _EXPRESSION.fullmatch(value):
        raise InputError(f"{key}: `$` takes a variable's name, not {value[1:]}. Assign that to a variable.")
    if not (match := _NAME.fullmatch(value)):
        return value
    if match[1] not in namespace:
        close = difflib.get_close_matches(match[1], [name for name in namespace if name[0] != "_"], 1)
        hint = f"Did you mean ${close[0]}?" if close else "Run the cell that defines it first."
        raise InputError(f"{key}: the notebook has no variable named {match[1]}. {hint}")
    return namespace[match[1]]


def _names_sources(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, str | os.PathLike) or _names_sources(item) for item in value)
    return type(value) is dict and set(value) <= set(Source.model_fields)


def with_names(value: Any, namespace: Mapping[str, Any], unnamed: dict[str, Any], key: str = "") -> Any:
    """The reverse of `with_values`. An object that no variable holds is given a name in `unnamed`."""
    if isinstance(value, str):
        return f"${value}" if _NAME.fullmatch(value) or _ESCAPED.fullmatch(value) else value
    if value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    name = next((name for name, held in namespace.items() if held is value and name[0] != "_"), None)
    if key not in ("source", "eval") or _names_sources(value):  # rows stay out of the cell's text
        if type(value) is dict and key == "reward":
            return {with_names(inner, namespace, unnamed, key): weight for inner, weight in value.items()}
        if type(value) is dict:
            return {inner: with_names(item, namespace, unnamed, inner) for inner, item in value.items()}
        if type(value) in (list, tuple):
            return [with_names(item, namespace, unnamed, key) for item in value]
    if name is None:
        name = f"{key}_{len(unnamed) + 1}"
        unnamed[name] = value
    return f"${name}"
