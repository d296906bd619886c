"""Works out what the data is for, before the tokenizer is loaded."""

import itertools
from collections import Counter

from nbfinetune.data.formats.examples import columns_of
from nbfinetune.data.formats.layouts import recognise
from nbfinetune.data.read.sources import Reader
from nbfinetune.data.rows import BadRow, LeftOut
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import TASKS


def choose_task(recipe: Recipe, readers: list[Reader]) -> str:
    """The task that the first rows of every source fit. Raises at once if a source has no known format."""
    usual: set[str] = set()
    for reader in readers:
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
            if recipe.task and recipe.task not in tasks:
                raise InputError(
                    f"`task: {recipe.task}` does not fit {reader.name}, whose format is {name}. "
                    f"Use `task: {tasks[0]}`, or say which columns to use with `columns:`."
                )
            if tasks != ("text", "chat"):  # tokenised rows go with either
                usual.add(tasks[0])
    if not recipe.task and len(usual) > 1:
        raise InputError(
            f"The sources are for different tasks ({', '.join(sorted(usual))}), and a run has one. "
            "Bring them into one format with `columns:`, or set `task:`."
        )
    task = recipe.task or (usual.pop() if usual else "text")
    if recipe.data.label_names and not TASKS[task].classifies:
        raise InputError(f"data.label_names is for a classifier, and the task is {task}. Remove the key.")
    return task
