"""Differences between the library versions that we support, each with the version that ends it."""

from typing import Any

from nbfinetune.plan.trainer_keys import transformers_keys


def checkpointing_settings(on: bool) -> dict[str, Any]:
    """Transformers 5.23 renamed the key. Ends when Unsloth, and so we, need 5.23."""
    renamed = "activation_checkpointing" in transformers_keys()
    return {"activation_checkpointing" if renamed else "gradient_checkpointing": on}
