"""Writes a run's result as a plain Transformers folder."""

import contextlib
import glob
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from filelock import FileLock

from nbfinetune.errors import InputError
from nbfinetune.export.card import write_card
from nbfinetune.model.result import Result
from nbfinetune.model.side_files import add_side_files
from nbfinetune.plan.fingerprint import check_model_unchanged, weight_files
from nbfinetune.plan.model_config import first_of, language_config, stays_quantised, towers
from nbfinetune.plan.plan import PLAN_VERSION, Plan
from nbfinetune.progress import progress
from nbfinetune.runs.files import link_or_copy, read_json, whole_folder, write_json

_SECONDS_BETWEEN_REPORTS = 5
_LAYOUT = 2  # raise it when a merge writes other files, so that those kept from before are made again


def merge(run: str, output: str | None, checkpoint: int | str | None, dtype: str | None) -> Path:
    return merged_folder(Result.open(run, checkpoint), dtype, Path(output) if output else None)


def merged_folder(result: Result, dtype: str | None = None, output: Path | None = None) -> Path:
    """Without `output` it is kept in the run, and made only once."""
    exports = result.folder.exports
    target = output or exports / f"merged{result.suffix}{f'-{dtype}' if dtype else ''}"
    stamp = exports / f"{target.name}.json"
    with contextlib.nullcontext() if output else FileLock(exports / "merged.lock"):
        made = None if output or not target.is_dir() else read_json(stamp)
        if made and (made.get("digest"), made.get("layout")) == (result.digest, _LAYOUT):
            write_card(result, target, made["drift"])  # there may be scores by now
        else:
            for left in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
                shutil.rmtree(left)  # by a merge that was killed
            with whole_folder(target) as draft:
                made = {
                    "digest": result.digest,
                    "layout": _LAYOUT,
                    "drift": _write_merged(result, dtype, draft),
                }
            if not output:
                write_json(stamp, made)
    if made["drift"]:
        progress(made["drift"])
    return target


def _write_merged(result: Result, asked: str | None, draft: Path) -> str | None:
    """Returns what it found of a quantised run's drift."""
    progress(f"Merging step {result.step} of {result.folder.name}.")
    from nbfinetune.export.fold import fold
    from nbfinetune.model.loading import empty_model, load_base

    recipe, plan, reported = result.recipe, _as_published(result.plan), time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            progress(f"Merged {done / 1e9:.1f} of {total / 1e9:.1f} GB.")

    weights, adapter = result.tuned()
    dtype = _dtype(result, asked)
    if quantised := stays_quantised(read_json(weights / "config.json")):
        try:
            model = load_base(weights, recipe, plan, dtype=dtype, device_map={"": "cpu"}).dequantize()
        except (NotImplementedError, ImportError) as error:
            raise InputError(
                f"The files of {plan.model_name} are quantised in a way that cannot be undone here "
                f"({error}). Register the adapter alone, or train on the model's 16-bit release."
            ) from None
        vars(model).pop("_weight_conversions", None)  # Transformers 5.17 keeps them, and cannot save by them
    else:
        model = empty_model(weights, recipe, plan, dtype=dtype)
    shutil.copytree(result.folder.tokenizer, draft, dirs_exist_ok=True)
    for source in (result.files, weights, Path(plan.model_dir)):
        add_side_files(source, draft)
    if (stops := result.files / "generation_config.json").is_file():
        shutil.copyfile(stops, draft / stops.name)
    with tempfile.TemporaryDirectory(dir=draft) as scratch:
        if adapter:
            _link_fitted(result, adapter := Path(scratch))
        fold(model, weights, adapter, dtype, draft, report, None if quantised else _published(result, model))
    del model
    drift = None
    if recipe.load_in_4bit or quantised:
        from nbfinetune.export.drift import measure_drift

        drift = measure_drift(result, draft)
    write_card(result, draft, drift)
    return drift


def _as_published(plan: Plan) -> Plan:
    """Exports have the whole model's names, also of a run that began by loading only the language model."""
    return plan.model_copy(update={"version": PLAN_VERSION})


def _link_fitted(result: Result, target: Path) -> None:
    shutil.copytree(result.files, target, copy_function=link_or_copy, dirs_exist_ok=True)
    if result.plan.version < 2 and towers(read_json(result.base() / "config.json")):
        from nbfinetune.model.adapter_files import fit_to_published
        from nbfinetune.model.loading import empty_model

        fit_to_published(target, empty_model(result.base(), result.recipe, _as_published(result.plan)))


def _published(result: Result, model: Any) -> Path | None:
    """The pretrained files, if they are of this class. A full fine-tune can often do without them."""
    config = language_config(read_json(result.tuned()[0] / "config.json"))
    lacks_tensors = towers(config) or first_of(config, "mtp_num_hidden_layers", "num_nextn_predict_layers")
    if not ((lacks_tensors and result.plan.version > 1) or weight_files(Path(result.plan.model_dir))):
        return None
    theirs = read_json((folder := result.pretrained()) / "config.json")
    is_alike = type(model).__name__ in (theirs.get("architectures") or ()) and not stays_quantised(theirs)
    return folder if is_alike else None


def _dtype(result: Result, asked: str | None) -> Any:
    """That of the pretrained model's files. A full fine-tune's own are in fp32."""
    import torch

    from nbfinetune.export.shards import main_dtype, stored_tensors
    from nbfinetune.model.loading import DTYPES

    if asked:
        return DTYPES[asked]
    pretrained = Path(result.plan.model_dir)
    if not (config := read_json(pretrained / "config.json")):
        config = read_json((pretrained := result.base()) / "config.json")
    stored = None if stays_quantised(config) else main_dtype(stored_tensors(pretrained))
    return stored or getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")


def link_adapter(result: Result, target: Path) -> None:
    """The adapter alone, with its tokenizer and card."""
    check_model_unchanged(result.plan)
    _link_fitted(result, target)
    add_side_files(Path(result.plan.model_dir), target)
    write_card(result, target, None, adapter=True)


def check_adapter_stands_alone(result: Result) -> None:
    if not result.adapter:
        raise InputError(f"The run {result.folder.name} is a full fine-tune, and has no adapter.")
    if result.folder.base.is_dir():
        raise InputError(
            f"The adapter of {result.folder.name} belongs to base weights that only this run has (LoftQ's, "
            "an earlier full fine-tune's, or those with new tokens). Export the merged model."
        )
