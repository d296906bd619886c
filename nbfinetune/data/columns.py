"""What the first rows tell before a tokenizer is loaded: the columns, and the task that they fit."""

import itertools
import json
from collections import Counter
from typing import Any

from nbfinetune.data.formats.examples import columns_of
from nbfinetune.data.formats.layouts import recognise, recognise_prompt
from nbfinetune.data.read.sources import Reader
from nbfinetune.data.rows import BadRow, LeftOut, Notes
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import load_recipe
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.rewards.signatures import Needs

_SHOWN = 200


def columns(recipe: dict[str, Any]) -> dict[str, str]:
    """For a frozen recipe with a `limit`. Each column comes with the start of its first value."""
    found: dict[str, str] = {}
    for row in Reader(load_recipe(recipe).data.parts()[0], Notes()).rows_with_images():
        for name, value in row.value.items() if isinstance(row.value, dict) else ():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            found[str(name)] = found.get(str(name)) or ("" if value is None else text[:_SHOWN])
    return found


def choose_task(recipe: Recipe, readers: list[Reader]) -> str:
    """The task that the first rows of every source fit. Raises at once if a source has no known format."""
    usual: set[str] = set()
    plain: list[Reader] = []
    for reader in () if recipe.task and TASKS[recipe.task].on_policy else readers:
        found: Counter[tuple[tuple[str, ...], str]] = Counter()
        problem = None
        for row in itertools.islice(reader.rows(), 100):
            try:
                layout = recognise(columns_of(row.value), reader.source, recipe.task)
                found[layout.tasks, layout.format] += 1
            except LeftOut:
                continue
            except BadRow as error:
                problem = problem or f"{row.place}: {error.sentence}"
        if problem and not found:
            raise InputError(problem)
        for (tasks, name), _ in found.most_common(1):
            if name == "text" and recipe.task in (None, "chat") and len(readers) > 1:
                plain.append(reader)
                continue
            if recipe.task and recipe.task not in tasks:
                raise InputError(
                    f"`task: {recipe.task}` does not fit {reader.name}, whose format is {name}. "
                    f"Use `task: {tasks[0]}`, or say which columns to use with `columns:`."
                )
            if name != "tokens" or len(tasks) == 1:  # tokenised rows may be of chats or of plain text
                usual.add(tasks[0])
    if plain and recipe.task and not usual:
        raise InputError("`task: chat` does not fit the data, which is all plain text. Use `task: text`.")
    if plain and "chat" not in usual:
        usual.add("text")
    for reader in plain:
        reader.is_text_among_chats = True
    if not recipe.task and len(usual) > 1:
        raise InputError(
            f"The sources are for different tasks ({', '.join(sorted(usual))}), and a run has one. "
            "Bring them into one format with `columns:`, or set `task:`."
        )
    task = recipe.task or (usual.pop() if usual else "text")
    if recipe.data.label_names and not TASKS[task].classifies:
        raise InputError(f"data.label_names is for a classifier, and the task is {task}. Remove the key.")
    return task


def check_columns(recipe: dict[str, Any]) -> None:
    """Raises what a run would, if the first rows have no known format. It needs no model."""
    loaded = load_recipe(recipe)
    readers = [Reader(part, Notes()) for part in loaded.data.parts()]
    if TASKS[choose_task(loaded, readers)].on_policy:
        taken = Needs.of(loaded).named
        for reader in readers:
            for row in itertools.islice((row for row in reader.rows() if isinstance(row.value, dict)), 1):
                try:
                    recognise_prompt(row.value, reader.source, taken, bool(loaded.environment_factory))
                except BadRow as error:
                    raise InputError(f"{row.place}: {error.sentence}") from None
