"""What a user's words become for a run's model: messages, or a text to go on with."""

import itertools
from typing import Any

from nbfinetune.plan.plan import Plan
from nbfinetune.recipe.tasks import TASKS


def learned_to_chat(plan: Plan) -> bool:
    formats = set(plan.data["format"].split("+"))
    return TASKS[plan.task].chats or bool({"messages", "sharegpt"} & formats)


def as_prompt(plan: Plan, tokenizer: Any, system: str | None, turns: list[str]) -> str | list[dict[str, Any]]:
    """`turns` are the user's and the model's by turns, with the user's last."""
    if not (tokenizer.chat_template and (system or learned_to_chat(plan))):
        return f"{system}\n\n" * bool(system) + "".join(turns)
    said = zip(itertools.cycle(("user", "assistant")), turns)
    return [{"role": role, "content": text} for role, text in [*[("system", system)] * bool(system), *said]]
