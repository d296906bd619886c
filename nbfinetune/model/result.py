"""What a run has trained: its output, or one of its checkpoints."""

import contextlib
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from nbfinetune.data.store.cache import hash_files
from nbfinetune.errors import InputError
from nbfinetune.model.output import write_output
from nbfinetune.model.prompts import learned_to_chat
from nbfinetune.plan.fingerprint import check_model_unchanged
from nbfinetune.plan.hub import fetch_weights
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.runs.checkpoints import Checkpoint, best_of, choose_checkpoint, whole_checkpoints
from nbfinetune.runs.events import History
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder


@dataclass(frozen=True)
class Result:
    folder: RunFolder
    recipe: Recipe
    plan: Plan
    files: Path
    """An adapter or a whole model, with the tokenizer and the stop tokens."""
    step: int
    suffix: str
    """Tells apart the exports of different checkpoints."""

    @classmethod
    def open(cls, run: str, checkpoint: int | str | None = None) -> Self:
        folder = RunFolder(Path(run))
        recipe, plan, kept = folder.recipe(), Plan.of(folder), whole_checkpoints(folder)
        with contextlib.suppress(OSError):  # someone else's run can still chat, and merge to elsewhere
            folder.exports.mkdir(exist_ok=True)
        if checkpoint is None:
            best = best_of(kept) if recipe.train.load_best_model_at_end else None
            return cls(folder, recipe, plan, folder.output, best.step if best else History(folder).step, "")
        chosen = choose_checkpoint(folder, kept, checkpoint)
        files = folder.exports / f"checkpoint-{chosen.step}"
        with FileLock(folder.exports / "checkpoint.lock"):
            # A resume may have made this step anew.
            if not files.is_dir() or files.stat().st_mtime < chosen.path.stat().st_mtime:
                _write_checkpoint(folder, recipe, plan, chosen, files)
        return cls(folder, recipe, plan, files, chosen.step, f"-{chosen.step}")

    @cached_property
    def digest(self) -> str:
        """Of the trained weights."""
        return hash_files(sorted(self.files.glob("*.safetensors")))

    @property
    def adapter(self) -> Path | None:
        return self.files if self.recipe.lora else None

    @property
    def stops(self) -> list[int]:
        return (read_json(self.files / "generation_config.json") or {}).get("eos_token_id") or []

    @property
    def chats(self) -> bool:
        """Whether its prompts go through a chat template."""
        return learned_to_chat(self.plan) and (self.files / "chat_template.jinja").is_file()

    def pretrained(self) -> Path:
        check_model_unchanged(self.plan)
        return fetch_weights(self.plan.model_name, self.plan.model_commit, Path(self.plan.model_dir))

    def base(self) -> Path:
        """The weights that the adapter belongs to: after LoftQ, its rounded ones."""
        return self.folder.base if self.folder.base.is_dir() else self.pretrained()

    def tuned(self) -> tuple[Path, Path | None]:
        """Weights and adapter."""
        return (self.base(), self.files) if self.recipe.lora else (self.files, None)

    def start(self) -> tuple[Path, Path | None]:
        """The model that the recipe names, as weights and adapter."""
        if self.recipe.lora and self.recipe.lora.init_lora_weights == "loftq":
            return self.pretrained(), None
        return self.base(), self.folder.first_adapter if self.folder.first_adapter.is_dir() else None


def _write_checkpoint(
    folder: RunFolder, recipe: Recipe, plan: Plan, chosen: Checkpoint, target: Path
) -> None:
    if plan.strategy == "ddp":
        return write_output(folder, plan, chosen.path, target)
    from nbfinetune.model.loading import empty_trainable

    model, state = empty_trainable(folder, recipe, plan), _gather(plan, chosen.path / "shards")
    first: dict[int, Any] = {}  # tied weights must be one tensor
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            state[name] = first.setdefault(id(parameter), state.get(name))
    with tempfile.TemporaryDirectory(dir=folder.exports) as whole:
        options = {"save_embedding_layers": False} if recipe.lora else {}
        model.save_pretrained(whole, state_dict=state, **options)
        write_output(folder, plan, Path(whole), target)


def _gather(plan: Plan, shards: Path) -> dict[str, Any]:
    """The trained tensors of a sharded checkpoint, whole, in one process."""
    if plan.strategy == "fsdp":
        import torch
        import torch.distributed.checkpoint as dcp

        entries: dict[str, Any] = dcp.FileSystemReader(shards).read_metadata().state_dict_metadata
        state = {
            name.removeprefix("model."): torch.empty(entry.size, dtype=entry.properties.dtype)
            for name, entry in entries.items()
            if name.startswith("model.")
        }
        dcp.load({"model": state}, checkpoint_id=shards, no_dist=True)
        return state
    if sys.modules.get("deepspeed") is None:
        sys.modules.pop("deepspeed", None)  # it was hidden, for speed
    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as gather
    except ImportError:
        raise InputError(
            "A ZeRO checkpoint needs DeepSpeed. Install nbfinetune's `deepspeed` extra."
        ) from None
    return gather(str(shards), "zero", exclude_frozen_parameters=True)
