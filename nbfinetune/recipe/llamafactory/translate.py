"""Turns LLaMA-Factory's flat keys into a recipe's. What would change the result is honoured or refused."""

import logging
from collections.abc import Mapping
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe.foreign import ONE_GPU, deepspeed_keys, with_own_keys
from nbfinetune.recipe.llamafactory import keys as tables
from nbfinetune.recipe.llamafactory.datasets import sources
from nbfinetune.recipe.schema import Recipe
from nbfinetune.recipe.tasks import OBJECTIVES, TASKS

_WORKED_OUT = {
    *("media_dir", "image_max_pixels", "freeze_vision_tower", "freeze_multi_modal_projector"),
    *("dataset", "eval_dataset", "dataset_dir", "max_samples", "val_size", "template", "enable_thinking"),
    "interleave_probs",
    *("packing", "neat_packing", "deepspeed", "disable_shuffling", "disable_gradient_checkpointing"),
}
_log = logging.getLogger(__name__)


def is_llamafactory(keys: Mapping[str, Any]) -> bool:
    return "model_name_or_path" in keys


def translate(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's keys, dotted, to be set in order. Our own keys may stand among LLaMA-Factory's, and win."""
    own = {key: value for key, value in keys.items() if key.partition(".")[0] in Recipe.model_fields}
    given = {key: value for key, value in keys.items() if key not in own and value is not None}
    theirs = tables.DEFAULTS | given
    if refusals := _refusals(theirs, "chat_template" in own):
        raise InputError("\n".join(["This LLaMA-Factory recipe cannot be run as it is.", *refusals]))

    ours = {name: theirs[key] for key, name in sorted(tables.RENAMED.items()) if key in theirs}
    ours |= {"lora": _lora(theirs)} | _objective(theirs) | _training(theirs)
    if isinstance(warmup := theirs.get("warmup_steps"), float) and 0 < warmup < 1:
        ours["train.warmup_ratio"] = ours.pop("train.warmup_steps")
    elif warmup:
        ours.pop("train.warmup_ratio", None)  # Transformers lets the steps win
    if "dataset" in theirs or "data" not in own:
        ours["data"] = _data(theirs)
    ours = with_own_keys(ours, own)
    _log.warning("\n- ".join(["Read as a LLaMA-Factory recipe. What differs:", *_differences(theirs, ours)]))
    return ours


def _refusals(theirs: dict[str, Any], has_template: bool) -> list[str]:
    known = {*tables.RENAMED, *tables.LORA, *tables.OBJECTIVE_SETTINGS, *tables.NO_EFFECT, *_WORKED_OUT}
    found = []
    for key, value in theirs.items():
        if key in tables.ONLY:
            if value not in tables.ONLY[key]:
                found.append(
                    f"{key}: {value} is not supported. Use {' or '.join(map(str, tables.ONLY[key]))}."
                )
        elif key not in known and value:
            # Never the value, which may be a token.
            found.append(f"{key}: not supported. {tables.FIXES.get(key, 'Remove it to train without.')}")
    if theirs.get("template") in tables.OWN_LAYOUTS and theirs["stage"] != "pt" and not has_template:
        found.append(
            f"template: {theirs['template']} is a layout of LLaMA-Factory's own. "
            "Add `chat_template:` with plain, chatml or a .jinja file."
        )
    if theirs.get("packing") and not theirs.get("neat_packing") and theirs["stage"] != "pt":
        found.append(
            "packing: rows would attend to each other. Add `neat_packing: true`, which keeps them apart."
        )
    if theirs["finetuning_type"] == "full" and False in (
        theirs.get("freeze_vision_tower"),
        theirs.get("freeze_multi_modal_projector"),
    ):
        found.append(
            "freeze_vision_tower: a full fine-tune trains only the language model. Use LoRA instead."
        )
    if theirs.get("interleave_probs") and theirs.get("mix_strategy") != "interleave_over":
        found.append("interleave_probs: it needs `mix_strategy: interleave_over`.")
    if theirs.get("val_size") and "eval_dataset" in theirs:
        found.append("val_size: give this or eval_dataset, not both.")
    return found


def _lora(theirs: dict[str, Any]) -> dict[str, Any] | bool:
    if theirs["finetuning_type"] == "full":
        return False
    lora = {name: theirs[key] for key, name in tables.LORA.items() if key in theirs}
    if lora.get("target_modules") in ("all", ["all"]):
        del lora["target_modules"]
    if theirs.get("freeze_vision_tower") is False:
        lora["vision"] = True
    if isinstance(lora["r"], int):
        lora.setdefault("lora_alpha", 2 * lora["r"])
    return lora


def _data(theirs: dict[str, Any]) -> dict[str, Any]:
    def section(key: str) -> dict[str, Any]:
        found = sources(key, theirs.get(key), str(theirs["dataset_dir"]), theirs["stage"])
        limit = {"limit": theirs["max_samples"]} if "max_samples" in theirs else {}
        return (found[0] if len(found) == 1 else {"source": found}) | limit

    data = section("dataset") | {"eval": None}
    if theirs.get("mix_strategy") == "interleave_over" and isinstance(data["source"], list):
        shares = theirs.get("interleave_probs") or [1] * len(data["source"])
        if len(shares := shares.split(",") if isinstance(shares, str) else shares) != len(data["source"]):
            raise InputError("interleave_probs: give one number for each dataset.")
        data["source"] = [
            part | {"weight": share} for part, share in zip(data["source"], shares, strict=True)
        ]
    parts: list[Any] = data["source"] if isinstance(data["source"], list) else [data]
    if any("image" in part["columns"] for part in parts):
        data["image_folder"] = str(theirs.get("media_dir", theirs["dataset_dir"]))
        data["max_pixels"] = theirs.get("image_max_pixels", 768 * 768)
    if "eval_dataset" in theirs:
        data["eval"] = section("eval_dataset")
    elif size := theirs.get("val_size"):
        data["eval"] = int(size) if isinstance(size, float) and size > 1 else size
    return data


def _objective(theirs: dict[str, Any]) -> dict[str, Any]:
    task = tables.TASK_OF_STAGE[theirs["stage"]]
    ours: dict[str, Any] = {"task": task}
    default, *others = TASKS[task].objectives
    if others and "pref_loss" in theirs:
        ours["train.loss_type"] = theirs["pref_loss"]
    settings = OBJECTIVES[theirs["pref_loss"] if theirs.get("pref_loss") in others else default].settings
    for key, name in tables.OBJECTIVE_SETTINGS.items():
        if key in theirs and name in settings:
            ours[f"train.{name}"] = theirs[key]
    if "nll_on_prompt" in settings:  # LLaMA-Factory's ORPO trains on the answers only
        ours["train.nll_on_prompt"] = False
    return ours


def _training(theirs: dict[str, Any]) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    if "quantization_bit" in theirs:
        ours["load_in_4bit"] = True
    if theirs.get("template") == "chatml":
        ours["chat_template"] = "chatml"
    if theirs.get("enable_thinking") is False:
        ours["chat_template_kwargs"] = {"enable_thinking": False}
    if theirs.get("neat_packing") or theirs.get("packing", theirs["stage"] == "pt"):
        ours["train.packing"] = True
    if theirs.get("disable_shuffling"):
        ours["train.train_sampling_strategy"] = "sequential"
    if theirs.get("disable_gradient_checkpointing"):
        ours["train.gradient_checkpointing"] = False
    return ours | (deepspeed_keys(theirs["deepspeed"]) if theirs.get("deepspeed") else {})


def _differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    found = ["output_dir: the run's files go under NBFINETUNE_HOME."] if "output_dir" in theirs else []
    if not ours.keys() & {"compute.gpus", "compute.processes"}:
        found.append(ONE_GPU)
    if theirs["stage"] == "pt":
        if ours.get("train.packing"):
            found.append("packing: texts stay apart, and one over cutoff_len goes on in further rows.")
        return found
    if theirs["stage"] == "kto":
        found.append("KTO's KL term is estimated over a whole step, not over each batch.")
    if "template" in theirs and "chat_template" not in ours:
        found.append(f"template: the model's own chat template stands in for {theirs['template']}.")
    return [
        *found,
        "cutoff_len: a longer row loses its end, not a part of both prompt and answer."
        if "train.max_length" in ours
        else "cutoff_len: left out, it cuts no row.",
        "A blank line, not a line break, comes between an Alpaca instruction and its input.",
    ]
