"""What the example notebooks need: data that they generate for themselves, and a model to start from."""

from nbfinetune.notebook.choices import default_model

__all__ = ["default_model"]
