"""A source's columns, for a form in which they are given their parts."""

import json
from typing import Any

from nbfinetune.data.formats.task import choose_task
from nbfinetune.data.read.sources import Reader
from nbfinetune.data.rows import Notes
from nbfinetune.recipe.load import load_recipe

_SHOWN = 200


def columns(recipe: dict[str, Any]) -> dict[str, str]:
    """For a frozen recipe with a `limit`. Each column comes with the start of its first value."""
    found: dict[str, str] = {}
    for row in Reader(load_recipe(recipe).data.parts()[0], Notes()).rows():
        for name, value in row.value.items() if isinstance(row.value, dict) else ():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            found[str(name)] = found.get(str(name)) or ("" if value is None else text[:_SHOWN])
    return found


def check_columns(recipe: dict[str, Any]) -> None:
    """Raises what a run would, if the first rows have no known format. It needs no model."""
    loaded = load_recipe(recipe)
    choose_task(loaded, [Reader(part, Notes()) for part in loaded.data.parts()])
