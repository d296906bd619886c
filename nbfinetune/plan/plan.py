"""The Plan: what was decided for a run. It is made once, and every attempt follows it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.memory.tokens import Tokens, pack_length
from nbfinetune.plan.memory.usage import Setting
from nbfinetune.plan.model_config import Config
from nbfinetune.recipe import Recipe, Train
from nbfinetune.recipe.schema import Engine
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.files import flush_to_disk, read_json, write_text
from nbfinetune.runs.folder import RunFolder

Precision = Literal["bf16", "fp16", "fp32"]
PLAN_VERSION = 2
STAGED_MODEL = "NBFINETUNE_STAGED_MODEL"  # set for ranks whose node has its own copy of the weights


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    version: int = 1
    """A run goes on by the rules that it began with. In version 1 a model with towers was loaded as
    AutoModelForCausalLM, PEFT chose the layers to adapt, and the routers' loss was always added."""
    engine: Engine
    device: Literal["cuda", "cpu"]
    precision: Precision
    strategy: str
    world_size: int
    reasons: dict[str, str]

    model_name: str
    """The pretrained model: a hub id or a folder."""
    model_commit: str | None
    model_dir: str
    """Where its files are on this machine."""
    model_fingerprint: dict[str, dict] | None = None
    """Of a folder's weights and config, as they were when the run began."""

    task: str
    data: dict[str, Any]
    """What preparing the data found: its fingerprint, row counts, stop tokens, label names."""
    max_length: int
    """The longest row allowed: the model's context, or `train.max_length` if that is less."""
    global_batch: int
    """Rows, or packs, in one optimizer step."""
    steps_per_epoch: int
    max_steps: int
    warmup_steps: int
    eval_steps: int | None
    save_steps: int | None
    learning_rate: float
    gradient_checkpointing: bool
    trained_token_ids: list[int] = []
    """Special and stop tokens that the base model never learned, whose own weights the adapter trains."""
    forked_at: int = 0
    """The step of the checkpoint that a fork took from its parent."""
    first_step: int = 0
    """Where the first epoch of this data began: 0, unless a fork has changed the data."""
    memory_gib: dict[str, float] | None = None
    """Of a rank, on its GPU or the host: the estimated `peak`, the `least` it can do with, and `free`."""

    def pack_length(self, train: Train) -> int:
        return pack_length(train, self.data["longest"], self.max_length)

    def memory_setting(self, recipe: Recipe, config: Config, steps: Sequence[int] = ()) -> Setting | None:
        """What the memory estimate goes by. None if the config does not tell the model's size."""
        if not (shape := Shape.of(config)):
            return None
        tokens = Tokens.of(recipe, self.data, steps)
        if TASKS[self.task].on_policy:
            tokens = Tokens.of_rollouts(recipe, self.data["longest"], self.world_size)
        teacher = self.data.get("teacher", {}).get("parameters", 0)
        decided = self.task, self.engine, self.strategy, self.precision, self.world_size
        return Setting(
            recipe, shape, tokens, *decided, self.device == "cuda", self.gradient_checkpointing, teacher
        )

    def base_dir(self, folder: RunFolder) -> Path:
        """The weights that the run's adapter belongs to, or that its full fine-tune starts from."""
        if staged := os.environ.get(STAGED_MODEL):
            return Path(staged)
        return folder.base if folder.base.is_dir() else Path(self.model_dir)

    def write(self, folder: RunFolder) -> None:
        flush_to_disk(
            folder.data, folder.base, folder.first_adapter, folder.teacher
        )  # a plan says that these are whole
        write_text(folder.plan_file, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        """None until the run's model and data are prepared."""
        fields = read_json(folder.plan_file)
        return cls(**fields) if fields else None

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        if folder.function_file.exists():
            folder.recipe()  # refuses
        return cls.model_validate_json(folder.plan_file.read_bytes())
