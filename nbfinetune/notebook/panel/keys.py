"""The recipe's keys as the form holds them: read from what a panel is given, edited, and masked."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.notebook.options import compute_overrides, parse_options
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import RecipeLike, given_keys, parse_keys, read_keys, with_key, with_overrides
from nbfinetune.secrets import MASK, masked

SHORT_FORMS = {"data": "source", "samples": "prompts"}
_ABSENT: Any = object()


def without_key(keys: Mapping[str, Any], dotted: str) -> dict[str, Any]:
    name, _, rest = dotted.partition(".")
    if rest and not isinstance(keys.get(name), Mapping):
        return dict(keys)
    inner = without_key(keys[name], rest) if rest else None
    return {**keys, name: inner} if inner else {key: value for key, value in keys.items() if key != name}


def value_at(keys: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        keys = keys.get(name) if isinstance(keys, Mapping) else None
    return keys


def is_cell(recipe: Any) -> bool:
    return isinstance(recipe, str) and ("\n" in recipe or recipe.startswith("%%finetune"))


def starting_keys(recipe: RecipeLike | None) -> dict[str, Any]:
    if isinstance(recipe, str | os.PathLike):
        return with_overrides(read_keys(Path(recipe).expanduser()), {})
    if not isinstance(recipe, Recipe | Mapping | None):
        raise InputError(f"A Panel starts from a Recipe, a dict or a path, not a {type(recipe).__name__}.")
    return long_forms({key: given_keys(value) for key, value in given_keys(recipe or {}).items()})


def long_forms(keys: dict[str, Any]) -> dict[str, Any]:
    short = [key for key in SHORT_FORMS if keys.get(key) is not None and type(keys[key]) is not dict]
    return keys | {key: {SHORT_FORMS[key]: keys[key]} for key in short}


def read_cell(cell: str) -> dict[str, Any]:
    """Of a `%%finetune` cell, or of a recipe's YAML: the options, and the `keys`."""
    magic = re.match(r"\s*%%finetune\b(.*)", cell)
    options = parse_options(magic[1] if magic else "")
    if options.base or options.python:
        raise InputError("The panel takes a whole recipe, and so no cell with --from or --python.")
    keys = with_overrides(parse_keys(cell[magic.end() if magic else 0 :], "the cell"), {})
    for key, value in compute_overrides(options).items():
        keys = (
            without_key(keys, f"compute.{key}") if value is None else with_key(keys, f"compute.{key}", value)
        )
    return {
        "variable": options.variable,
        "wait": options.wait,
        "name": options.name,
        "keys": long_forms(keys),
    }


def with_edits(now: Any, before: Any, edited: Any) -> Any:
    """`now`, changed wherever `edited` differs from `before`."""
    if edited == before:
        return now
    sections: list[Any] = [{} if value is _ABSENT else value for value in (now, before, edited)]
    if not all(type(section) is dict for section in sections):
        return edited
    merged = {key: with_edits(*(s.get(key, _ABSENT) for s in sections)) for key in sections[2] | sections[0]}
    kept = {key: value for key, value in merged.items() if value is not _ABSENT}
    return kept if kept or edited is not _ABSENT else _ABSENT


def without_secrets(keys: dict[str, Any]) -> dict[str, Any]:
    """As a notebook may save them. Of a sweep that is not yet valid, any part could be a secret."""
    sweep = keys.get("sweep")
    unreadable = type(sweep) is not dict and "compute" in str(sweep)
    return masked(keys, in_cell=True) | ({"sweep": MASK} if unreadable else {})


def with_secrets(keys: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """The reverse, for keys that were made from `whole` and may have been edited since."""
    return with_edits(whole, without_secrets(whole), keys)
