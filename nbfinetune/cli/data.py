"""The command that previews data."""

import json
import sys
from typing import Annotated

import typer

from nbfinetune.api.preview import preview
from nbfinetune.cli.arguments import AsJson, Overrides
from nbfinetune.recipe.data import Data
from nbfinetune.recipe.load import load_recipe, parse_overrides

_SHOWN = 3


def data(
    source: Annotated[str, typer.Argument(help="A file, folder, glob or hub id.", metavar="SOURCE")],
    model: Annotated[
        str, typer.Option(help="Whose tokenizer and chat template to use. Weights are read only for GRPO.")
    ],
    overrides: Overrides = None,
    limit: Annotated[
        int | None,
        typer.Option(min=0, help=f"How many examples to show. Default: {_SHOWN}; with --json, all."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the model would see and learn. Keys of `data:` need no prefix: columns.text=body."""
    keys = {
        f"data.{key}" if key.partition(".")[0] in Data.model_fields and key != "revision" else key: value
        for key, value in parse_overrides(overrides or []).items()
    }
    recipe = load_recipe({"model": model, "data": source}, keys)
    result = preview(recipe, limit=_SHOWN if limit is None and not as_json else limit)
    text, encoding = json.dumps(vars(result), indent=2) if as_json else repr(result), sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding))
