"""Lets an adapter teach a base model tokens that pretraining never used: a stop token, or `special_tokens`.

The output rows of such tokens are near zero, or all alike. LoRA leaves those rows alone, so it can raise the
stop token's probability only together with that of its twins. The cure is to train the rows themselves.
"""

from pathlib import Path

import numpy as np

from nbfinetune.errors import InputError
from nbfinetune.model.tensor_files import entries
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder

_HEADS = ("lm_head.weight", "embed_out.weight")
_TIED = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_ALIKE = 0.05  # two rows' distance as a share of their length
_TINY = 0.05  # a row's length as a share of an ordinary word's
_NEIGHBOURS = 256  # unused tokens lie beside the stop token, or at the vocabulary's end


def untrained_tokens(folder: RunFolder, recipe: Recipe, plan: Plan) -> list[int]:
    """The tokens whose rows the adapter must train. One that goes on from another keeps that one's."""
    if not recipe.lora:
        return []
    special = plan.data.get("special_token_ids", [])
    if earlier := read_json(folder.first_adapter / "adapter_config.json"):
        indices = earlier.get("trainable_token_indices") or []
        tokens = next(iter(indices.values())) if isinstance(indices, dict) else indices
        if set(special) - set(tokens):
            raise InputError(
                "special_tokens: an adapter that has been started already cannot learn new tokens. Merge the "
                "earlier run and give that folder as `model`, or do without LoftQ."
            )
        return tokens
    named = {name.rpartition(".")[2] for name in (*recipe.lora.modules_to_save, *recipe.lora.target_modules)}
    if taken := {"lm_head", "embed_tokens"} & named:
        if special and len(taken) == 1 and not TASKS[plan.task].classifies:
            raise InputError(
                f"special_tokens: `lora` names {taken.pop()}, so the new tokens would be trained on one side "
                "only. Name both embed_tokens and lm_head, or neither."
            )
        return []  # the user has taken these layers in hand, and PEFT wraps a layer only once
    stops = plan.data["stop_token_ids"] if TASKS[plan.task].chats and TASKS[plan.task].imitates else []
    return sorted({*special, *(token for token in stops if _is_untrained(token, plan.base_dir(folder)))})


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
