"""Answers prompts with a run's base model and with its tuned one."""

from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.inference.generator import greedy
from nbfinetune.model.prompts import as_prompt
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import base_and_tuned, tokenizer_of
from nbfinetune.model.served import prompt_tokens
from nbfinetune.recipe.tasks import TASKS


def chat(run: str, prompts: list[str], system: str | None, max_new_tokens: int) -> list[tuple[str, str]]:
    result = Result.open(run)
    if TASKS[result.plan.task].classifies:
        raise InputError(f"The run {result.folder.name} trained a classifier, which does not chat.")
    tokenizer = tokenizer_of(result)
    rows = [prompt_tokens(tokenizer, as_prompt(result.plan, tokenizer, system, [text])) for text in prompts]

    def answers(model: Any, _: str) -> list[str]:
        found = greedy(model, rows, result.stops, max_new_tokens)
        return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in found]

    return list(zip(*base_and_tuned(result, answers), strict=True))
