"""The recipe: every key, its type and its default."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, JsonValue, ValidationError, field_validator, model_validator

from nbfinetune.errors import InputError
from nbfinetune.recipe.data import Data, is_section
from nbfinetune.recipe.deepspeed import DeepSpeedJson
from nbfinetune.recipe.messages import explain
from nbfinetune.recipe.section import Count, Integer, Names, Number, Section
from nbfinetune.recipe.train import Train

Engine = Literal["fast", "unsloth", "trl"]
Task = Literal["chat", "text", "classify", "prefer"]
_Index = Annotated[Integer, Field(ge=0)]


class LoftQ(Section):
    loftq_bits: Literal[4, 8] = 4
    """The precision that the base weights are rounded to."""
    loftq_iter: Count = 1
    """Rounds of quantising and fitting the adapter to the error."""


class Lora(Section):
    r: Count = 16
    """The adapter's rank."""
    lora_alpha: Annotated[Number, Field(gt=0)] | None = None
    """The update is scaled by lora_alpha / r. Left out: equal to r."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    target_modules: Annotated[Names, Field(min_length=1)] = ["all-linear"]
    """The layers to adapt, by the end of their names. Each must match a layer."""
    modules_to_save: Names = []
    """Layers to train in full and save with the adapter, such as embed_tokens and lm_head."""
    use_rslora: bool = False
    """Scale by lora_alpha / sqrt(r) (rank-stabilised LoRA)."""
    use_dora: bool = False
    """Also learn each output's magnitude (DoRA)."""
    init_lora_weights: Literal[True, "gaussian", "loftq"] = True
    """How the adapter starts. With `loftq` it makes up for rounding the base weights."""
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


class Compute(Section):
    gpus: _Index | list[_Index] | None = None
    """How many GPUs, or a list of their ids; 0 trains on the CPU. Left out: one if there is one."""
    processes: Count | None = None
    """How many ranks to run on the CPU, with `gpus: 0`."""
    nodes: Literal[1] = 1
    """How many machines."""
    strategy: Literal["auto", "ddp", "fsdp", "zero2", "zero3"] = "auto"
    """How the ranks share the model. `auto` is ddp if all of it fits each GPU, and else fsdp."""
    offload: bool = False
    """Keep the optimizer in host memory, and with zero3 the weights too. Alone, it means zero3."""
    deepspeed: DeepSpeedJson = None
    """Your own DeepSpeed settings, for ZeRO stage 2 or 3: a JSON file, or its keys."""
    max_memory: ByteSize | None = None
    """The most memory that a rank may take, such as `8GiB`. A bare number is GiB."""

    @field_validator("max_memory", mode="before")
    @classmethod
    def _bare_number_is_gib(cls, value: Any) -> Any:
        if isinstance(value, bool) or value == 0:
            raise ValueError("must be a size, such as 8GiB")
        # Nobody means a limit of under a mebibyte, and larger numbers are bytes as we store them.
        return int(value * 2**30) if isinstance(value, int | float) and value < 2**20 else value

    @field_validator("gpus")
    @classmethod
    def _each_gpu_once(cls, value: Any) -> Any:
        if isinstance(value, list) and len(set(value)) < len(value):
            raise ValueError("lists a GPU twice")
        return value


class Recipe(Section):
    """What to train, on what, and how. `Recipe(model=..., data=...)` takes the same keys as the YAML."""

    model: Annotated[str, Field(min_length=1)]
    """A hub id, a folder, or an earlier run whose result to go on from."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    load_in_4bit: bool = False
    """Keep the base weights in 4 bits (QLoRA)."""
    data: Data
    """A file, folder, hub id or notebook value; short for `{source: ...}`."""
    task: Task | None = None
    """What to learn. Left out: recognised from the data."""
    chat_template: str | None = None
    """A template's name or a .jinja file. Left out: the model's own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables for the template, such as `enable_thinking: false`. They become the export's defaults."""
    lora: Lora | Literal[False] = Lora()
    """The adapter's settings; `false` is a full fine-tune."""
    engine: Literal["auto", "fast", "unsloth", "trl"] = "auto"
    """What runs the training step. `auto` takes the quickest that can run the recipe."""
    train: Train = Train()
    """Length, batch size, learning rate and the like."""
    compute: Compute = Compute()
    """Where to train."""

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise InputError(explain(error, Recipe)) from None

    @field_validator("model", "chat_template", mode="before")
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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.load_in_4bit and self.lora is False:
            raise ValueError("4-bit weights cannot be trained. Remove `load_in_4bit` or `lora: false`")
        return self
