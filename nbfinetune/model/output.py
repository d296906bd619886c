"""Makes a run's output, a folder that PEFT or Transformers loads, from one of its checkpoints."""

import shutil
from pathlib import Path

from nbfinetune.model.side_files import add_side_files
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.files import link_or_copy, read_json, whole_folder, write_json
from nbfinetune.runs.folder import RunFolder

_MODEL_FILES = ("adapter_*", "model*.safetensors*", "config.json", "*.py")


def write_output(folder: RunFolder, plan: Plan, checkpoint: Path, target: Path | None = None) -> None:
    with whole_folder(target or folder.output) as draft:
        shutil.copytree(folder.tokenizer, draft, dirs_exist_ok=True)
        for path in {path for pattern in _MODEL_FILES for path in checkpoint.glob(pattern)}:
            link_or_copy(path, draft / path.name)
        for base in (folder.base, Path(plan.model_dir)):
            add_side_files(base, draft)
        if adapter := read_json(draft / "adapter_config.json"):
            # By its hub id where it has one, so that the folder works on another machine.
            name, commit = (
                (str(folder.base), None) if folder.base.is_dir() else (plan.model_name, plan.model_commit)
            )
            write_json(
                draft / "adapter_config.json", adapter | {"base_model_name_or_path": name, "revision": commit}
            )
        if not TASKS[plan.task].classifies:
            write_json(draft / "generation_config.json", _generation_config(folder, plan))


def _generation_config(folder: RunFolder, plan: Plan) -> dict:
    """The base's settings, and as stop tokens also those that ended the answers in training."""
    base = plan.base_dir(folder)
    outer = read_json(base / "config.json")
    model_config = (outer.get("text_config") or {}) | outer
    fallback = {key: model_config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = read_json(base / "generation_config.json") or fallback
    # With this mark Transformers would rebuild the settings from config.json, and lose ours.
    config.pop("_from_model_config", None)
    own = config.get("eos_token_id")
    stops = [*plan.data["stop_token_ids"], *(own if isinstance(own, list) else [own])]
    return config | {"eos_token_id": list(dict.fromkeys(stop for stop in stops if stop is not None)) or None}
