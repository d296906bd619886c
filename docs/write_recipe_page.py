"""Writes docs/recipe.md from the schema: python docs/write_recipe_page.py"""

import json
import typing
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from nbfinetune import Recipe
from nbfinetune.recipe.messages import all_keys
from nbfinetune.recipe.tasks import OBJECTIVES, TASKS
from nbfinetune.recipe.train import REFUSED

PAGE = Path(__file__).with_name("recipe.md")
INTRODUCTION = """\
<!-- Made from the schema by write_recipe_page.py. Change the keys' docstrings, not this page. -->
# The recipe

A recipe is the body of a `%%finetune` cell, a YAML file, a dict, or `nbfinetune.Recipe(...)`. Only `model` \
and `data` are needed.

```yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {source: chats.jsonl, eval: 0.1}
lora: {r: 16}
train: {num_train_epochs: 0.5, learning_rate: 2e-4}
```

It is read as YAML 1.2, so `2e-4` is a number and `no` is text. A file may have 1 MiB and, with its aliases \
expanded, 100,000 values. Relative paths start from the current folder.

With `model:` naming an earlier run or an adapter's folder, training goes on from that adapter, with a new \
optimizer. LoftQ stores the rounded base weights in the run, since its adapter belongs to those alone.
"""


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [value for value in typing.get_args(annotation) if isinstance(value, str)]
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def _row(key: str, field: FieldInfo) -> str:
    default = field.default
    shown = (
        "" if field.is_required() or default in (None, [], {}) or isinstance(default, BaseModel) else default
    )
    shown = shown if shown == "" else f"`{json.dumps(shown).replace(chr(34), '')}`"
    choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
    meaning = " ".join((field.description or "").split()) + (f" Choices: {choices}." if choices else "")
    return f"| `{key}` | {shown} | {meaning} |"


def _objectives() -> str:
    rows = []
    for name, objective in OBJECTIVES.items():
        tasks = {task: each.objectives for task, each in TASKS.items() if name in each.objectives}
        chosen_by = " or ".join(f"`task: {task}`" for task in tasks)
        if any(objectives[0] != name for objectives in tasks.values()):
            chosen_by += f" with `loss_type: {name}`"
        keys = ", ".join(f"`{key}: {json.dumps(value)}`" for key, value in objective.settings.items())
        rows += [f"| {objective.title} | {chosen_by} | {keys} |"] if keys else []
    about = "These go under `train:`. [Preferences](preferences.md) explains them.\n"
    heading = ["| Objective | Chosen by | Keys and their defaults |", "|---|---|---|"]
    return "\n".join(["## An objective's keys\n", about, *heading, *rows, ""])


def page() -> str:
    sections: dict[str, list[str]] = {}
    for key, field in all_keys(Recipe):
        if not key.startswith("data.eval."):  # a source's keys again
            section, dot, name = key.partition(".")
            sections.setdefault(f"`{section}:`" if dot else "Top level", []).append(_row(name or key, field))
    parts = [INTRODUCTION]
    for title, rows in sections.items():
        parts.append("\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]))
    parts.append(_objectives())
    refused = ", ".join(f"`{key}`" for key in sorted(REFUSED))
    parts.append(
        "## Other `train:` keys\n\nAny other key of the installed TRL's `SFTConfig` (for "
        "DPO, its `DPOConfig`) passes through, and is "
        "checked before the model loads. Such keys follow TRL's and Transformers' releases, not ours. "
        f"These would work against nbfinetune, and are refused with the reason: {refused}.\n"
    )
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
