"""The command that says whether a recipe fits."""

import json
from pathlib import Path
from typing import Annotated

import typer

from nbfinetune.api.estimate import estimate as estimate_of
from nbfinetune.cli.arguments import AsJson, Overrides
from nbfinetune.recipe.load import load_recipe, parse_overrides


def estimate(
    recipe: Annotated[Path, typer.Argument(help="A YAML file.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a recipe fits this machine, and if not, what change would."""
    found = estimate_of(load_recipe(recipe, parse_overrides(overrides or [])))
    print(json.dumps({k: v for k, v in vars(found).items() if k[0] != "_"}) if as_json else found)
