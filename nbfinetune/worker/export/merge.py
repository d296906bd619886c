"""Writes a run's result as a plain Transformers folder."""

import json
import shutil
from pathlib import Path

from filelock import FileLock

from nbfinetune.plan.hub import fetch_weights
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.files import read_json, whole_folder, write_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.worker.called import progress


def base_weights(folder: RunFolder, plan: Plan) -> Path:
    if folder.base.is_dir():
        return folder.base
    return fetch_weights(plan.model_name, plan.model_commit, Path(plan.model_dir))


def merge(run: str, output: str | None = None) -> Path:
    folder = RunFolder(Path(run))
    if output:
        _write_merged(folder, Path(output))
        return Path(output)
    target, stamp = folder.exports / "merged", folder.exports / "merged.json"
    folder.exports.mkdir(exist_ok=True)
    with FileLock(folder.exports / "merged.lock"):
        # Only another attempt can change the run's result.
        made_from = {"attempts": len(folder.attempts())}
        if not target.is_dir() or read_json(stamp) != made_from:
            _write_merged(folder, target)
            write_json(stamp, made_from)
    return target


def _write_merged(folder: RunFolder, target: Path) -> None:
    from peft import PeftModel

    from nbfinetune.worker.model import load_base

    progress(f"Merging {folder.name}.")
    recipe, plan = folder.recipe(), Plan.of(folder)
    base = base_weights(folder, plan)
    if recipe.lora:
        model = PeftModel.from_pretrained(load_base(base, recipe, plan, dtype="auto"), folder.output)
        model = model.merge_and_unload(safe_merge=True)
        head = model.get_output_embeddings()
        if head is not None and head.weight.data_ptr() != model.get_input_embeddings().weight.data_ptr():
            model.config.tie_word_embeddings = False  # or loading would put the embeddings over the head
    else:
        config = json.loads((base / "config.json").read_bytes())
        dtype = config.get("dtype") or config.get("torch_dtype") or "auto"
        model = load_base(folder.output, recipe, plan, dtype=dtype)
    with whole_folder(target) as draft:
        model.save_pretrained(draft)
        shutil.copytree(folder.tokenizer, draft, dirs_exist_ok=True)
        if (stops := folder.output / "generation_config.json").is_file():
            shutil.copyfile(stops, draft / stops.name)
