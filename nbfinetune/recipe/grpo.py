"""The `train:` keys of GRPO. They have TRL's names wherever TRL has the key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from nbfinetune.errors import InputError
from nbfinetune.recipe.messages import explain
from nbfinetune.recipe.section import Count, Integer, Number, Section
from nbfinetune.recipe.train import Train

_USUAL_PROMPTS = 8
_ONE_UPDATE = "each batch of completions gives one update, so there is no ratio to clip"
NOT_OFFERED = {
    **dict.fromkeys(
        ["top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"],
        "it would bias the gradient, which assumes the model's whole distribution. Use train.temperature",
    ),
    **dict.fromkeys(["epsilon", "epsilon_high", "delta", "num_iterations"], _ONE_UPDATE),
    **dict.fromkeys(
        ["steps_per_generation", "generation_batch_size"], "completions are sampled anew for each step"
    ),
    "use_vllm": "completions are sampled from the weights being trained, with no vLLM",
    "max_prompt_length": "prompts are never cut. train.max_length limits prompt and completion together",
    "log_completions": "all completions are kept, in run.rollouts",
}


class GrpoSettings(Section):
    num_generations: Count = 8
    """Completions to sample for each prompt. They form a group, and are compared with each other."""
    max_completion_length: Count = 512
    """The most tokens in a completion, including the results of tools."""
    temperature: Annotated[Number, Field(gt=0)] = 1.0
    """Higher values give more varied completions."""
    beta: Annotated[Number, Field(ge=0)] = 0.0
    """The weight of a KL penalty that keeps the model near where it started."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """What the loss is divided by: the step's tokens, each completion's length, or a constant."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    mask_truncated_completions: bool = False
    """Do not train on completions that were cut off."""
    reward_weights: list[Number] | None = None
    """A weight for each reward function. Default: 1 each."""
    reward_timeout: Annotated[Number, Field(gt=0)] = 60.0
    """The time limit for one call of a reward function or tool, in seconds."""
    reward_workers: Count | None = None
    """Processes that run reward functions and tools, for each rank. Default: one per core, up to 8."""
    max_tool_calling_iterations: Count = 8
    """The most turns with tool calls in one completion."""
    teacher_weight: Annotated[Number, Field(ge=0)] = 1.0
    """The weight of the teacher's signal, beside a reward."""
    stall_patience: Annotated[Integer, Field(ge=0)] = 10
    """End the run after this many steps in a row with nothing to learn from. 0 turns that off."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value

    @classmethod
    def of(cls, train: Train) -> Self:
        given = train.passed_through
        for key in filter(NOT_OFFERED.__contains__, given):
            raise InputError(f"train.{key}: remove it, since {NOT_OFFERED[key]}.")
        try:
            return cls(**{key: given[key] for key in cls.model_fields if key in given})
        except ValidationError as error:
            raise InputError(
                "\n".join(f"train.{line}" for line in explain(error, cls).splitlines())
            ) from None


def prompts_per_step(train: Train, ranks: int) -> int:
    """As in TRL, the batch size counts completions."""
    if not {"per_device_train_batch_size", "gradient_accumulation_steps"} & train.model_fields_set:
        return max(_USUAL_PROMPTS, ranks)
    completions = train.per_device_train_batch_size * train.gradient_accumulation_steps * ranks
    if completions % (group := GrpoSettings.of(train).num_generations):
        raise InputError(
            f"train.per_device_train_batch_size: a step has {completions} completions (batch size x "
            f"accumulation x ranks), which is no multiple of num_generations ({group}). Change one, or "
            f"leave out the batch size and accumulation to get {_USUAL_PROMPTS} prompts in a step."
        )
    return completions // group
