"""Shows what a recipe's data becomes, before any weights are loaded."""

import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nbfinetune.api import preview_views
from nbfinetune.errors import InputError
from nbfinetune.launch.child import call
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import RecipeLike, load_recipe


@dataclass(frozen=True, repr=False)
class Preview:
    format: str
    task: str
    rows: int
    """Read from all sources, the skipped ones too."""
    skipped: int
    truncated: int
    tokens_lost: int
    """To `max_length`."""
    train_rows: int
    eval_rows: int
    tokens: int
    trained_tokens: int
    longest: int
    max_length: int
    histogram: dict[str, list[int]]
    """Lengths before truncation: `counts[i]` are over `edges[i]` and at most `edges[i + 1]`."""
    label_names: list[str]
    label_counts: list[int]
    cached: bool
    warnings: list[str]
    """Losses that follow from your own choices, such as `max_length`."""
    notes: list[str]
    """What else was found or done."""
    examples: list[dict[str, Any]]
    """Each has `text` (all that the model sees), `trained` (the spans under the loss), `spans` (where
    they are in the text) and `tokens`; for a classifier and KTO `label`, and for a preference `rejected`."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return preview_views.as_text(vars(self))

    def _repr_html_(self) -> str:
        return preview_views.as_html(vars(self))


def preview(recipe: RecipeLike | Any = None, /, *, limit: int | None = 5, **keys: Any) -> Preview:
    """Reads and tokenises the data as training would, and returns counts, warnings and examples.

        preview(panel.recipe)
        preview("chats.jsonl", model="HuggingFaceTB/SmolLM2-135M-Instruct")

    The first argument is a recipe; or the data, if `model` is given and `data` is not. Other keywords
    are keys of the recipe. `limit` is how many examples to show; None shows all. All rows are counted.
    """
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int) or limit < 0):
        raise InputError(f"limit is the number of examples to show, not {limit!r}.")
    if recipe is None or ("model" in keys and "data" not in keys and not _is_recipe(recipe)):
        recipe = {} if recipe is None else {"data": recipe}
    with tempfile.TemporaryDirectory(prefix="nbfinetune-") as inputs:
        frozen = freeze(load_recipe(recipe, keys), Path(inputs)).model_dump(mode="json", exclude_unset=True)
        return Preview(**call("nbfinetune.data.preview:preview", recipe=frozen, limit=limit))


def _is_recipe(value: Any) -> bool:
    if isinstance(value, str | Path):
        return str(value).endswith((".yaml", ".yml"))
    return isinstance(value, Recipe) or (isinstance(value, dict) and "data" in value)
