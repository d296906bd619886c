"""The checks of a GRPO run that need the tokenizer. They run before any weights are downloaded."""

from typing import Any

from nbfinetune.data.template.tokenizer import load_tokenizer
from nbfinetune.errors import InputError
from nbfinetune.plan.hub import fetch_model
from nbfinetune.plan.teacher import about_the_teacher, keep_teacher
from nbfinetune.recipe import Recipe
from nbfinetune.runs.folder import RunFolder

_TOO_SLOW_FOR_LORA = 2e-6


def checked_for_grpo(folder: RunFolder, recipe: Recipe, data: dict[str, Any]) -> dict[str, Any]:
    """`data`, with what is known of the teacher."""
    rate = recipe.train.learning_rate
    if recipe.lora and rate and rate <= _TOO_SLOW_FOR_LORA:
        slow = f"A learning rate of {rate:g} suits a full fine-tune. LoRA needs about 1e-5 or more to learn."
        data = data | {"warnings": [*data["warnings"], slow]}
    if not recipe.teacher:
        return data
    tokenizer = load_tokenizer(recipe, folder.tokenizer)
    with about_the_teacher():
        teacher = fetch_model(recipe.teacher)
    theirs = load_tokenizer(
        recipe.model_copy(update={"model": recipe.teacher}), teacher.tokenizer
    ).get_vocab()
    if unlike := sum(theirs.get(token) != number for token, number in tokenizer.get_vocab().items()):
        raise InputError(
            f"teacher: {recipe.teacher} has another tokenizer than the model: {unlike:,} of the "
            f"{len(tokenizer):,} tokens differ. Choose a teacher of the same family."
        )
    return data | {"teacher": keep_teacher(folder, teacher)}
