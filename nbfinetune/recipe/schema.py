"""The recipe: every key, its type and its default."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, ValidationError, field_validator, model_validator

from nbfinetune.errors import InputError
from nbfinetune.recipe import callables
from nbfinetune.recipe.compute import Compute
from nbfinetune.recipe.data import Data, is_section
from nbfinetune.recipe.grid import checked_grid
from nbfinetune.recipe.messages import explain
from nbfinetune.recipe.section import Count, Names, Number, Section
from nbfinetune.recipe.tasks import TASKS, TaskName
from nbfinetune.recipe.train import Train
from nbfinetune.secrets import masked

Engine = Literal["fast", "unsloth", "trl"]
_SIGNALS = "reward", "environment_factory", "teacher"  # what GRPO can learn from


class LoftQ(Section):
    loftq_bits: Literal[4, 8] = 4
    """The number of bits to quantise the base weights to."""
    loftq_iter: Count = 1
    """How many times to quantise the weights and fit the adapter to the quantisation error."""


class Lora(Section):
    r: Count = 16
    """The adapter's rank."""
    lora_alpha: Annotated[Number, Field(gt=0)] | None = None
    """The update is scaled by lora_alpha / r. Default: equal to r."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    target_modules: Annotated[Names, Field(min_length=1)] = ["all-linear"]
    """The layers to adapt, matched by name suffix. `all-linear` means all projections and experts."""
    modules_to_save: Names = []
    """Layers to train in full and save with the adapter, such as embed_tokens and lm_head."""
    vision: bool = False
    """Adapt the vision encoder too. It needs data with images."""
    use_rslora: bool = False
    """Scale by lora_alpha / sqrt(r) (rank-stabilised LoRA)."""
    use_dora: bool = False
    """Also learn each output's magnitude (DoRA)."""
    init_lora_weights: Literal[True, "gaussian", "loftq"] = True
    """How to initialise the adapter. `loftq` compensates for quantising the base weights."""
    loftq_config: LoftQ = LoftQ()
    """Settings for `init_lora_weights: loftq`."""

    @field_validator("modules_to_save", mode="before")
    @classmethod
    def _null_is_empty(cls, value: Any) -> Any:
        return [] if value is None else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.loftq_config != LoftQ() and self.init_lora_weights != "loftq":
            raise ValueError("loftq_config has no effect without `init_lora_weights: loftq`")
        if "all-linear" in self.target_modules and len(self.target_modules) > 1:
            raise ValueError("target_modules is `all-linear` or a list of names, not both")
        return self


_Token = Annotated[str, Field(pattern=r"\S")]


class SpecialTokens(Section):
    additional_special_tokens: list[_Token] = []
    """Texts that each become one token, whose embeddings are trained."""
    bos_token: _Token | None = None
    """The token that begins a text."""
    eos_token: _Token | None = None
    """The token that ends a text."""
    pad_token: _Token | None = None
    """The token that fills a batch."""
    unk_token: _Token | None = None
    """The token for unknown text."""


class Samples(Section):
    prompts: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=32)]
    """The prompts to answer."""
    images: list[Any] = []
    """An image file for each prompt, or null for a prompt without one."""
    system: str | None = None
    """A system message to put before each prompt."""
    max_new_tokens: Count = 64
    """The maximum length of an answer, in tokens."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.images and len(self.images) != len(self.prompts):
            raise ValueError("`images` needs one item for each prompt. Use null for a prompt with no image")
        return self


class Recipe(Section):
    """What to train, on what, and how. `Recipe(model=..., data=...)` takes the same keys as the YAML."""

    model: Annotated[str, Field(min_length=1)]
    """The model to train: a Hub id, a folder, or the name of an earlier run."""
    revision: str | None = None
    """A branch, tag or commit of a Hub model."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    load_in_4bit: bool = False
    """Keep the base weights in 4 bits (QLoRA)."""
    data: Data
    """The training data. A file, folder, Hub id or notebook variable is short for `{source: ...}`."""
    task: TaskName | None = None
    """What to learn. By default it is detected from the data, but `kto` must be set."""
    reward: list[Any] = []
    """A function that scores a completion, a list of them, or `{function: weight}`. It implies GRPO."""
    tools: list[Any] = []
    """Functions that the model can call while it writes a completion, for GRPO."""
    environment_factory: Any = None
    """A class with `reset`, for GRPO. Each completion gets an instance, whose public methods are tools."""
    teacher: Annotated[str, Field(min_length=1)] | None = None
    """A model to distil from, with or without a reward. It must have the same tokenizer."""
    chat_template: str | None = None
    """`plain`, `chatml`, `llama3`, `alpaca` or a .jinja file. Default: the model's own chat template."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Template variables, such as `enable_thinking: false`. They become the exported model's defaults."""
    special_tokens: SpecialTokens = SpecialTokens()
    """Tokens to add to the tokenizer. A list is short for `{additional_special_tokens: ...}`."""
    lora: Lora | Literal[False] = Lora()
    """The LoRA adapter's settings. Use `false` for a full fine-tune."""
    engine: Literal["auto", "fast", "unsloth", "trl"] = "auto"
    """What computes the forward and backward passes. `auto` is the fastest that supports the recipe."""
    train: Train = Train()
    """Training settings, such as the number of steps, the batch size and the learning rate."""
    compute: Compute = Compute()
    """Where to train."""
    samples: Samples | None = None
    """Prompts to answer before training and at each evaluation. A list is short for `{prompts: ...}`."""
    register_as: str | None = None
    """Once the run has finished, merge it and register it in MLflow under this name."""
    sweep: dict[str, list[Any] | bool] = {}
    """Values to try for dotted keys, such as `{lora.r: [8, 16]}`. `halving: true` stops the worse early."""

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise InputError(explain(error, Recipe)) from None

    def __repr_args__(self) -> Any:
        """A sweep may try values of `compute.env`."""
        return [(k, masked({k: v})[k] if k == "sweep" else v) for k, v in super().__repr_args__()]

    @model_validator(mode="before")
    @classmethod
    def _rewards_imply_grpo(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        if isinstance(weighted := keys.get("reward"), Mapping):
            given = keys.get("train") or {}
            train = given.model_dump(exclude_unset=True) if isinstance(given, Train) else given
            if not isinstance(train, Mapping) or "reward_weights" in train:
                raise ValueError(
                    "give the rewards' weights under `reward` or as train.reward_weights, not both"
                )
            keys = keys | {
                "reward": list(weighted),
                "train": {**train, "reward_weights": [*weighted.values()]},
            }
        return keys | {"task": "grpo"} if not keys.get("task") and any(map(keys.get, _SIGNALS)) else keys

    @field_validator("reward", "tools", mode="before")
    @classmethod
    def _functions(cls, value: Any) -> Any:
        several = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return list(map(callables.checked, several))

    @field_validator("environment_factory")
    @classmethod
    def _factory(cls, value: Any) -> Any:
        return None if value is None else callables.checked(value)

    @field_validator("model", "teacher", "chat_template", mode="before")
    @classmethod
    def _path_or_run(cls, value: Any) -> Any:
        # A Run is path-like too: its path is its folder.
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("data", mode="before")
    @classmethod
    def _source_alone(cls, value: Any) -> Any:
        return value if is_section(value) else {"source": value}

    @field_validator("lora", "train", "compute", mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        return {} if value is None or value is True else value

    @field_validator("special_tokens", mode="before")
    @classmethod
    def _tokens_alone(cls, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            return {"additional_special_tokens": [value] if isinstance(value, str) else value}
        return {} if value is None else value

    @field_validator("samples", mode="before")
    @classmethod
    def _prompts_alone(cls, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            return {"prompts": [value] if isinstance(value, str) else value} if value else None
        return value

    @field_validator("register_as")
    @classmethod
    def _model_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"\w([\w .-]*\w)?", value):
            raise ValueError("must be a name such as support, or main.default.support in Unity Catalog")
        return value

    @field_validator("sweep", mode="before")
    @classmethod
    def _grid(cls, value: Any) -> Any:
        return checked_grid(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sweep and self.register_as:
            raise ValueError("`register_as` would register every run of the sweep. Use sweep.best.register()")
        if self.samples and self.task and TASKS[self.task].classifies:
            raise ValueError("a classifier answers no prompts. Remove `samples`")
        if self.load_in_4bit and self.lora is False:
            raise ValueError("4-bit weights cannot be trained. Remove `load_in_4bit` or `lora: false`")
        if self.train.fp8 and (
            not self.lora or self.load_in_4bit or self.lora.use_dora or self.lora.lora_dropout
        ):
            raise ValueError(
                "train.fp8 needs LoRA with no load_in_4bit, use_dora or lora_dropout. Remove one"
            )
        given = [key for key in (*_SIGNALS, "tools") if getattr(self, key)]
        on_policy = bool(self.task and TASKS[self.task].on_policy)
        if given and self.task and not on_policy:
            raise ValueError(f"`{given[0]}` is for `task: grpo`, and the task is {self.task}. Remove one")
        if (given or on_policy) and set(given).isdisjoint(_SIGNALS):
            raise ValueError("GRPO needs something to learn from. Add `reward: $my_function`, or a `teacher`")
        return self
