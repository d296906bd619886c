"""Lets an adapter teach a base model to stop at a token that pretraining never used.

The output rows of such tokens are near zero, or all alike. LoRA leaves those rows alone, so it can raise the
stop token's probability only together with that of its twins. The cure is to train the rows themselves.
"""

from pathlib import Path
from typing import Any

import numpy as np

from nbfinetune.errors import InputError
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.worker.tensor_files import entries

_HEADS = ("lm_head.weight", "embed_out.weight")
_TIED = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_ALIKE = 0.05  # two rows' distance as a share of their length
_TINY = 0.05  # a row's length as a share of an ordinary word's
_NEIGHBOURS = 256  # unused tokens lie beside the stop token, or at the vocabulary's end


def with_stop_tokens(folder: RunFolder, recipe: Recipe, plan: Plan, log: EventLog) -> Plan:
    """The plan, with the tokens whose rows must be trained and an engine that can train them."""
    if not recipe.lora or plan.task != "chat":
        return plan
    if earlier := read_json(folder.first_adapter / "adapter_config.json"):
        indices = earlier.get("trainable_token_indices") or []
        tokens = next(iter(indices.values())) if isinstance(indices, dict) else indices
    elif {"lm_head", "embed_tokens"} & {*recipe.lora.modules_to_save, *recipe.lora.target_modules}:
        return plan  # the user has taken these layers in hand, and PEFT wraps a layer only once
    else:
        tokens = [
            token for token in plan.data["stop_token_ids"] if _is_untrained(token, plan.base_dir(folder))
        ]
    if not tokens:
        return plan
    if plan.strategy == "zero3":
        # PEFT adds the rows to the whole matrix at moments when ZeRO-3 has not gathered it.
        raise InputError(
            "compute.strategy: the model's stop token is untrained, and zero3 cannot train its rows alone. "
            "Use fsdp or zero2, or add `modules_to_save: [lm_head]` under `lora:`."
        )
    if recipe.engine in ("fast", "unsloth") and plan.engine != "trl" and not earlier:
        problem = f"The model's stop token is untrained, and `{plan.engine}` cannot train it"
        log.note(f"{problem}, so answers may not end. Use `engine: auto`.", "warning")
        return plan
    log.note("The base model never learned the token that ends an answer, so the adapter trains it too.")
    reasons = plan.reasons | {"engine": "only it can train the stop token's own weights"}
    return plan.model_copy(update={"trained_token_ids": tokens, "engine": "trl", "reasons": reasons})


def _is_untrained(token: int, base: Path) -> bool:
    stored = {name: entry for path in base.glob("*.safetensors") for name, entry in entries(path).items()}
    matrix = next((stored[name] for ends in (_HEADS, _TIED) for name in stored if name.endswith(ends)), None)
    if matrix is None or not matrix.is_float or token >= matrix.shape[0]:
        return False
    start = max(token - _NEIGHBOURS, 0)
    near = matrix.rows(start, token - start + _NEIGHBOURS)
    words = matrix.rows(matrix.shape[0] // 2, _NEIGHBOURS)
    length = np.linalg.norm(row := near[token - start])
    if length <= _TINY * np.median(np.linalg.norm(words, axis=1)):
        return True
    return int((np.linalg.norm(near - row, axis=1) <= _ALIKE * length).sum()) > 1


def token_rows(model: Any, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    """For PEFT's `trainable_token_indices`, which follows a tied head by itself."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight is embeddings.weight:
        return tokens
    return {name: tokens for name, module in model.named_modules() if module in (embeddings, head)}
