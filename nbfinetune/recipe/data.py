"""The recipe's `data:` section."""

from typing import Any

from nbfinetune.recipe.section import Section


class Data(Section):
    source: Any
    """A file, a folder, a hub id, or a notebook value."""
