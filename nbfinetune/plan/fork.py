"""A fork: a run that begins at another's checkpoint. It takes what it needs, so the parent may be removed."""

import shutil
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from nbfinetune.errors import InputError
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.checkpoints import (
    MARKER,
    TRAINER_STATE,
    Checkpoint,
    checkpoint_path,
    mark_complete,
    whole_checkpoints,
)
from nbfinetune.runs.files import link_or_copy, read_json, write_json
from nbfinetune.runs.folder import RunFolder

_OF_THE_DATA = (
    *("data", "chat_template", "reward", "tools", "environment_factory", "teacher"),
    "train.max_length",
)
_OF_THE_BATCH = (
    "train.per_device_train_batch_size",
    "train.gradient_accumulation_steps",
    "train.num_generations",
    "train.generation_batch_size",
)


class Fork(BaseModel):
    parent: str
    step: int
    changed: list[str]
    """The dotted keys in which the recipes differ."""
    plan: Plan
    """The parent's."""
    curve: dict[str, Any]
    """The parent's smoothed loss or reward up to `step`, as `x` and `y`, for the charts."""

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        fields = read_json(folder.fork)
        return cls(**fields) if fields else None

    def changes(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.changed)

    @property
    def keeps_data(self) -> bool:
        return not self.changes(*_OF_THE_DATA)

    @property
    def keeps_batch(self) -> bool:
        return not self.changes(*_OF_THE_BATCH)

    @property
    def first_step(self) -> int:
        """New data gets whole epochs."""
        return self.step if self.changes("data.source", "data.split", "data.config") else self.plan.first_step

    def check_has_steps(self, max_steps: int) -> None:
        if max_steps <= self.step:
            raise InputError(
                f"The fork would end at step {max_steps:,}, and it begins at step {self.step:,}. "
                f"Give it more to do, such as max_steps={2 * self.step}."
            )

    def continued(self, fresh: Plan) -> Plan:
        """The fork's plan, from the one that its recipe would have by itself."""
        before = self.plan
        self.check_has_steps(fresh.max_steps)
        if fresh.task != before.task:
            raise InputError(
                f"data: it is for the task {fresh.task}, and a fork keeps its parent's, {before.task}."
            )
        kept = {key: getattr(before, key) for key in ("version", "precision", "trained_token_ids")}
        reasons = fresh.reasons | {"precision": before.reasons["precision"]}
        if not self.changes("train.warmup"):
            kept["warmup_steps"] = before.warmup_steps
        if not self.changes("engine") and before.engine == "trl":
            kept["engine"], reasons["engine"] = before.engine, before.reasons["engine"]
        own = {"forked_at": self.step, "first_step": self.first_step, "reasons": reasons}
        return fresh.model_copy(update=kept | own)

    def take_from(self, parent: RunFolder, folder: RunFolder) -> None:
        """Links the checkpoint, the starting weights and perhaps the tokens into the fork's folder."""
        target = checkpoint_path(folder, self.step)
        chosen = next((each for each in whole_checkpoints(parent) if each.step == self.step), None)
        try:
            if chosen is None:
                raise FileNotFoundError
            _link(chosen.path, target, MARKER)
        except OSError:
            raise InputError(
                f"The run {self.parent} has just removed its checkpoint of step {self.step}. Choose another."
            ) from None
        if not (is_comparable := self.keeps_data and not self.changes("train.beta", "train.loss_type")):
            write_json(target / TRAINER_STATE, {"global_step": self.step, "log_history": []})
        mark_complete(Checkpoint(target, self.step, chosen.eval_loss if is_comparable else None))
        for name in ("base", "first_adapter", *["data", "teacher"] * self.keeps_data):
            if getattr(parent, name).is_dir():
                _link(getattr(parent, name), getattr(folder, name))
        write_json(folder.fork, self.model_dump(mode="json"))


def _link(source: Path, target: Path, *but: str) -> None:
    shutil.rmtree(target, ignore_errors=True)  # a request over ssh may be repeated
    shutil.copytree(source, target, copy_function=link_or_copy, ignore=shutil.ignore_patterns(*but))
