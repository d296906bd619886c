"""Answers prompts with a run's base model and with its tuned one."""

from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.inference.generator import greedy
from nbfinetune.model.prompts import asking, open_uri
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import base_and_tuned, feature_caches, tokenizer_of, vision_of
from nbfinetune.recipe.tasks import TASKS


def chat(
    run: str, prompts: list[str], system: str | None, max_new_tokens: int, images: list[list[str]]
) -> list[tuple[str, str]]:
    """`images` has each prompt's, as `data:` addresses."""
    result = Result.open(run)
    if TASKS[result.plan.task].classifies:
        raise InputError(f"The run {result.folder.name} trained a classifier, which does not chat.")
    tokenizer, caches = tokenizer_of(result), feature_caches(result)

    def answers(model: Any, name: str) -> list[str]:
        vision = vision_of(result, model, open_uri, caches[name]) if any(images) else None
        rows = [
            asking(result.plan, tokenizer, system, [text], [own], vision)
            for text, own in zip(prompts, images, strict=True)
        ]
        found = greedy(model, rows, result.stops, max_new_tokens, vision=vision, images=images)
        return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in found]

    return list(zip(*base_and_tuned(result, answers), strict=True))
