"""What a user's words become for a run's model: messages, or a text to go on with."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbfinetune.data.store.rows import IGNORED
from nbfinetune.pictures import from_data_uri, open_image
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe.tasks import TASKS


def learned_to_chat(plan: Plan) -> bool:
    formats = set(plan.data["format"].split("+"))
    return TASKS[plan.task].chats or bool({"messages", "sharegpt"} & formats)


def as_prompt(
    plan: Plan, tokenizer: Any, system: str | None, turns: list[str], images: Sequence[int] = ()
) -> str | list[dict[str, Any]]:
    """`turns` are the user's and the model's by turns, with the user's last.

    `images` says how many each of the user's turns begins with.
    """
    if not (tokenizer.chat_template and (system or any(images) or learned_to_chat(plan))):
        return f"{system}\n\n" * bool(system) + "".join(turns)
    contents: list[Any] = list(turns)
    for place, count in enumerate(images):
        if count:
            contents[2 * place] = [*[{"type": "image"}] * count, {"type": "text", "text": turns[2 * place]}]
    said = zip(itertools.cycle(("user", "assistant")), contents)
    return [{"role": role, "content": text} for role, text in [*[("system", system)] * bool(system), *said]]


def open_uri(uri: str) -> Any:
    return open_image(from_data_uri(uri))


def asking(
    plan: Plan, tokenizer: Any, system: str | None, turns: list[str], images: list[list[str]], vision: Any
) -> list[int]:
    """The prompt's tokens. `images` has those of each user turn, by the names that `vision` opens."""
    from nbfinetune.model.served import prompt_tokens

    prompt = as_prompt(plan, tokenizer, system, turns, list(map(len, images)))
    opened = [vision.open(name) for own in images for name in own]
    return prompt_tokens(tokenizer, prompt, None, opened, vision and vision.processor)


def last_answer(row: dict[str, Any]) -> tuple[list[int], list[int]] | None:
    """The tokens before the last trained span, and the span. None for plain text, which has no prompt."""
    trained = np.flatnonzero(row["labels"] != IGNORED)
    gaps = np.flatnonzero(np.diff(trained) > 1)
    start = trained[gaps[-1] + 1] if len(gaps) else trained[0]
    if start <= 1:
        return None
    return row["input_ids"][:start].tolist(), row["input_ids"][start : trained[-1] + 1].tolist()
