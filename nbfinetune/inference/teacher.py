"""The model that a run distils from. It scores the tokens that the student has sampled."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from nbfinetune.compat import keep_four_bits_trainable
from nbfinetune.data.store.rows import Row
from nbfinetune.model.adapter_files import load_adapter
from nbfinetune.model.loading import four_bits, load_published, with_unpacking
from nbfinetune.model.scoring import predictions
from nbfinetune.model.served import unpacking
from nbfinetune.plan.fast_support import AMPERE
from nbfinetune.plan.model_config import stays_quantised
from nbfinetune.plan.teacher import teacher_files
from nbfinetune.recipe import Recipe
from nbfinetune.runs.folder import RunFolder


def load_frozen(weights: Path, adapter: Path | None, recipe: Recipe, **options: Any) -> Any:
    """In 4 bits if the recipe's own model is."""
    trust = {"trust_remote_code": recipe.trust_remote_code}
    config = AutoConfig.from_pretrained(weights, **trust)
    can_route = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= AMPERE
    is_quantised = stays_quantised(config.to_dict()) or (unpacking(config) and not can_route)
    if recipe.load_in_4bit and not is_quantised:
        options["quantization_config"] = four_bits(options["dtype"], experts=can_route)
    model = load_published(weights, config, weights, **trust, **with_unpacking(config, options))
    keep_four_bits_trainable(model)  # repacked, it would also round otherwise than the student
    return (load_adapter(model, adapter) if adapter else model).eval().requires_grad_(False)


class Teacher:
    def __init__(self, folder: RunFolder, recipe: Recipe, facts: dict[str, Any], **options: Any) -> None:
        """`options` are for `from_pretrained`."""
        self._model = load_frozen(*teacher_files(folder, facts), recipe, **options)

    def log_probs(self, row: Row) -> np.ndarray:
        """Of the trained tokens."""
        # A student's vocabulary may have more padding at its end.
        last = self._model.config.get_text_config().vocab_size - 1
        return -predictions(
            self._model, {key: np.minimum(row[key], last) for key in ("input_ids", "labels")}
        )[0].numpy()
