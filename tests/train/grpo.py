"""Tiny GRPO runs."""

import json

from nbfinetune.recipe.load import load_recipe
from tests import tiny

ROWS = [{"question": f"Write {letter * (n + 1)}.", "letter": letter} for n, letter in enumerate("abcdefghij")]


def save_model(folder, **changes):
    """It has three stop tokens, so that some of its random completions end by themselves."""
    tiny.save_model(folder, **changes)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0, 1]}))
    return folder


def letters(completion):
    return sum(character.isalpha() and character.isascii() for character in completion) / 10


def recipe(model, **overrides):
    """`train__max_steps=3` sets train.max_steps."""
    train = {"max_steps": 3, "learning_rate": 1e-2, "num_generations": 4, "max_completion_length": 24}
    keys = {"model": model, "data": {"source": ROWS}, "reward": letters, "compute": {"gpus": 0}}
    keys["train"] = train | {
        "per_device_train_batch_size": 12 // overrides.get("compute__processes", 1),
        "reward_workers": 1,
    }
    return load_recipe(keys, {key.replace("__", "."): value for key, value in overrides.items()})
