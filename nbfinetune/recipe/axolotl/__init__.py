"""Reads Axolotl's YAML as a recipe."""

from nbfinetune.recipe.axolotl.translate import is_axolotl, translate

__all__ = ["is_axolotl", "translate"]
