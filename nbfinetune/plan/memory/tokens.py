"""How many tokens a rank holds at once, at the run's heaviest moment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from nbfinetune.recipe import Recipe, Train
from nbfinetune.recipe.grpo import GrpoSettings, prompts_per_step
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.recipe.train import USUAL_LENGTH


def pack_length(train: Train, longest: int, limit: int | None = None) -> int:
    """The tokens that a pack holds. `limit` is the longest row that the model may be given."""
    length = train.max_length or max(USUAL_LENGTH, longest)
    return min(length, limit or length)


def longest_row(recipe: Recipe, stored: int) -> int:
    """For GRPO a row is a stored prompt and its completion."""
    if not (recipe.task and TASKS[recipe.task].on_policy):
        return stored
    whole = stored + GrpoSettings.of(recipe.train).max_completion_length
    return min(whole, recipe.train.max_length or whole)


@dataclass(frozen=True)
class Tokens:
    step: int
    """A rank's share of the heaviest step, with no padding."""
    batch: int
    """The largest batch, with its padding."""
    longest: int
    trained_share: float = 1.0
    sampled: int = 0
    """For GRPO, how many completions a rank samples in a step."""
    steps: Sequence[int] = ()
    """A rank's share of each step, if that is known."""

    @classmethod
    def of_rollouts(cls, recipe: Recipe, prompt: int, ranks: int) -> Self:
        """As if every prompt had this many tokens, and every completion were cut off."""
        longest, group = longest_row(recipe, prompt), GrpoSettings.of(recipe.train).num_generations
        prompts, written = (
            -(-prompts_per_step(recipe.train, ranks) // ranks),
            group * max(longest - prompt, 1),
        )
        batch = recipe.train.per_device_train_batch_size * longest
        return cls(
            prompts * (prompt + written), batch, longest, written / (prompt + written), prompts * group
        )

    @classmethod
    def unread(cls, recipe: Recipe, limit: int) -> Self:
        """Before the data is read: as if every row had `max_length` tokens, or else the usual 2,048."""
        train, max_length = recipe.train, min(recipe.train.max_length or USUAL_LENGTH, limit)
        batch = train.per_device_train_batch_size * max_length * TASKS[recipe.task or "chat"].rows_per_example
        return cls(batch * train.gradient_accumulation_steps, batch, max_length)

    @classmethod
    def of(cls, recipe: Recipe, data: dict[str, Any], steps: Sequence[int] = ()) -> Self:
        """`data` is what preparing it found. Without `steps`, every batch counts as the largest."""
        train, longest = recipe.train, min(data["longest"], recipe.train.max_length or data["longest"])
        share = data["trained_tokens"] / data["tokens"] if data.get("trained_tokens") else 1.0
        size, sides = train.per_device_train_batch_size, TASKS[data["task"]].rows_per_example
        batch = min(size, data["train_rows"]) * sides * longest
        if train.packing:
            batch = min(size * pack_length(train, longest), data["train_rows"] * longest)
        step = max(steps, default=min(batch * train.gradient_accumulation_steps, data["tokens"]))
        return cls(step, batch, longest, share, steps=steps)
