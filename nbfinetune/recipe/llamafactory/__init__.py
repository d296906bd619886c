"""Reads LLaMA-Factory's YAML as a recipe."""

from nbfinetune.recipe.llamafactory.translate import is_llamafactory, translate

__all__ = ["is_llamafactory", "translate"]
