"""What the user asks for: the recipe's schema, and reading it from YAML, dicts and overrides."""

from nbfinetune.recipe.compute import Compute
from nbfinetune.recipe.schema import Lora, Recipe, Train

__all__ = ["Compute", "Lora", "Recipe", "Train"]
