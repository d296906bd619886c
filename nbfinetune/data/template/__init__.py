"""Writes an example with the model's template, and makes its tokens and loss mask."""
