"""Turns Axolotl's flat keys into a recipe's. What would change the result is honoured or refused."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, TypeAdapter, ValidationError

from nbfinetune.errors import InputError
from nbfinetune.recipe.axolotl import datasets
from nbfinetune.recipe.axolotl import keys as tables
from nbfinetune.recipe.foreign import ONE_GPU, deepspeed_keys, with_own_keys
from nbfinetune.recipe.freeze import TEMPLATE_NAMES

_OWN = ("data", "lora", "train", "compute", "task", "engine", "samples", "register_as", "sweep", "model")
_WORKED_OUT = {
    *("datasets", "test_datasets", "val_set_size", "load_in_4bit", "lora_target_linear"),
    *("bf16", "fp16", "tf32"),
    *(
        "chat_template",
        "chat_template_kwargs",
        "special_tokens",
        "tokens",
        "evals_per_epoch",
        "saves_per_epoch",
    ),
    *("fsdp", "fsdp_version", "fsdp_config", "deepspeed", "plugins", "model_type", "type_of_model"),
    *("wandb_project", "wandb_entity", "wandb_mode", "use_wandb", "use_tensorboard"),
}
# Values that are read here, before the recipe's schema could turn "4" or "false" into what they mean.
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("load_in_4bit", "lora_target_linear", "use_wandb", "use_tensorboard"), bool),
    **dict.fromkeys(("bf16", "fp16", "tf32"), bool | Literal["auto"]),
    **dict.fromkeys(("evals_per_epoch", "saves_per_epoch"), NonNegativeInt),
    "num_epochs": PositiveFloat,
    "val_set_size": int | float,
}
_log = logging.getLogger(__name__)


def is_axolotl(keys: Mapping[str, Any]) -> bool:
    return "base_model" in keys and any(
        key in keys for key in ("datasets", "pretraining_dataset", "adapter", "sequence_len")
    )


def translate(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's keys, dotted, to be set in order. Our own keys may stand among Axolotl's, and win."""
    own = {key: value for key, value in keys.items() if key.partition(".")[0] in _OWN}
    theirs = tables.DEFAULTS | {
        key: value for key, value in keys.items() if key not in own and value is not None
    }
    theirs |= {key: _typed(key, theirs[key]) for key in _KINDS.keys() & theirs.keys()}
    task, loss_type = tables.RL.get(str(theirs.get("rl")), (None, None))
    if "data" in own:
        theirs = {key: value for key, value in theirs.items() if key not in ("datasets", "test_datasets")}
    if refusals := _refusals(theirs, task, "data" in own):
        raise InputError("\n".join(["This Axolotl recipe cannot be run as it is.", *refusals]))

    ours = {name: theirs[key] for key, name in tables.RENAMED.items() if key in theirs}
    ours |= {"lora": _lora(theirs)} | _tokens(theirs) | _training(theirs) | _logging(theirs)
    if task:
        ours |= {"task": task} | ({"train.loss_type": loss_type} if loss_type else {})
        ours |= {f"train.{name}": theirs[key] for key, name in tables.RL_SETTINGS.items() if key in theirs}
    if "datasets" in theirs:
        ours["data"] = _data(theirs, task)
    ours = with_own_keys(ours, own)
    _log.warning("\n- ".join(["Read as an Axolotl recipe. What differs:", *_differences(theirs, ours)]))
    return ours


def _typed(key: str, value: Any) -> Any:
    try:
        return TypeAdapter(_KINDS[key]).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key}: {error.errors()[0]['msg']}.") from None


def _types(theirs: dict[str, Any]) -> set[str]:
    items = [item for key in ("datasets", "test_datasets") for item in theirs.get(key) or []]
    return {str(item.get("type")) for item in items if isinstance(item, dict)}


def _refusals(theirs: dict[str, Any], task: str | None, has_own_data: bool) -> list[str]:
    known, found = {*tables.RENAMED, *tables.LORA, *tables.RL_SETTINGS, *_WORKED_OUT}, []
    for key, value in theirs.items():
        if key in tables.ONLY:
            if value not in tables.ONLY[key] and (value or key == "shuffle_merged_datasets"):
                found.append(
                    f"{key}: {value} is not supported. Use {' or '.join(map(str, tables.ONLY[key]))}."
                )
        elif value and key not in known and not tables.NO_EFFECT.fullmatch(key):
            # Never the value, which may be a token.
            found.append(f"{key}: not supported. {tables.FIXES.get(key, 'Remove it to train without.')}")
    for plugin in theirs.get("plugins") or []:
        if not tables.FAST_KERNELS.fullmatch(str(plugin)):
            found.append(f"plugins: {plugin} is not supported. Remove it to train without.")
    for key in theirs.keys() & {"model_type", "type_of_model"}:
        if not str(theirs[key]).endswith(("ForCausalLM", "ForConditionalGeneration")):
            found.append(f"{key}: {theirs[key]} is not supported. Only language models that write text are.")
    if "rl" not in theirs or task:
        for key in ["datasets"] * (not has_own_data) + ["test_datasets"] * bool(theirs.get("test_datasets")):
            found += datasets.refusals(key, theirs.get(key), task)
    if theirs.get("val_set_size") and theirs.get("test_datasets"):
        found.append("val_set_size: give this or test_datasets, not both.")
    if not found and {"alpaca", "chat_template"} <= _types(theirs):
        found.append(
            "datasets: `alpaca` and `chat_template` need two prompt formats, and a run has one. Use one type."
        )
    return found + _sharding_refusals(theirs)


def _sharding_refusals(theirs: dict[str, Any]) -> list[str]:
    found, config = [], theirs.get("fsdp_config") or {}
    if not isinstance(config, dict):
        return ["fsdp_config: must be a section of keys."]
    for key, value in config.items():
        if value and not tables.FSDP_NO_EFFECT.fullmatch(name := str(key).removeprefix("fsdp_")):
            offload = " To offload to CPU memory, replace the `fsdp` keys with `compute: {offload: true}`."
            found.append(
                f"fsdp_config.{key}: not supported. Remove it.{offload * (name == 'offload_params')}"
            )
    if _is_sharded(theirs) and (theirs.get("load_in_4bit") or theirs.get("adapter") == "qlora"):
        found.append(
            "fsdp: weights in 4 bits are not sharded. Remove the `fsdp` keys, or use `adapter: lora`."
        )
    return found


def _is_sharded(theirs: dict[str, Any]) -> bool:
    return bool(theirs.get("fsdp") or theirs.get("fsdp_config"))


def _lora(theirs: dict[str, Any]) -> dict[str, Any] | bool:
    if not theirs.get("adapter"):
        return False
    lora = {name: theirs[key] for key, name in tables.LORA.items() if key in theirs}
    if theirs.get("lora_target_linear"):
        named = lora.pop("target_modules", None) or []
        if beyond := [name for name in ("embed_tokens", "lm_head") if name in named]:
            raise InputError(
                f"lora_target_linear: it cannot go with {beyond[0]}. List all layers in lora_target_modules."
            )
    elif not lora.get("target_modules"):
        raise InputError("lora_target_modules: list the layers to adapt, or set `lora_target_linear: true`.")
    return lora


def _data(theirs: dict[str, Any], task: str | None) -> dict[str, Any]:
    def section(key: str) -> dict[str, Any]:
        found = datasets.sources(theirs[key], task)
        return found[0] if len(found) == 1 else {"source": found}

    size = theirs.get("val_set_size")
    size = int(size) if isinstance(size, float) and size > 1 else size
    return section("datasets") | {"eval": section("test_datasets") if theirs.get("test_datasets") else size}


def _tokens(theirs: dict[str, Any]) -> dict[str, Any]:
    ours = {key: theirs[key] for key in ("special_tokens", "chat_template_kwargs") if theirs.get(key)}
    if theirs.get("tokens"):
        special = ours.get("special_tokens", {})
        listed = [*(special.get("additional_special_tokens") or []), *theirs["tokens"]]
        ours["special_tokens"] = special | {"additional_special_tokens": listed}
    name = str(theirs.get("chat_template"))
    if name.endswith(".jinja") or (name in TEMPLATE_NAMES and "alpaca" not in _types(theirs)):
        ours["chat_template"] = name
    elif "alpaca" in _types(theirs):
        ours["chat_template"] = "alpaca"
    return ours


def _training(theirs: dict[str, Any]) -> dict[str, Any]:
    ours = {f"train.{key}": True for key in ("bf16", "fp16", "tf32") if theirs.get(key) is True}
    ours |= {"train.bf16": False} if theirs.get("bf16") is False else {}
    ours |= {"load_in_4bit": True} if theirs.get("load_in_4bit") or theirs.get("adapter") == "qlora" else {}
    ours |= {"compute.strategy": "fsdp"} if _is_sharded(theirs) else {}  # type: ignore[dict-item]
    found: dict[str, Any] = ours | (deepspeed_keys(theirs["deepspeed"]) if theirs.get("deepspeed") else {})
    if not theirs.keys() & {"warmup_steps", "warmup_ratio"}:
        found["train.warmup_ratio"] = 0.03
    for kind in ("eval", "save"):
        each, epochs = theirs.get(f"{kind}s_per_epoch"), theirs.get("num_epochs", 1)
        if each:
            is_fraction = each > 1 and each * epochs > 1
            found |= (
                {f"train.{kind}_steps": 1 / (each * epochs)}
                if is_fraction
                else {f"train.{kind}_strategy": "epoch"}
            )
    return found


def _logging(theirs: dict[str, Any]) -> dict[str, Any]:
    wanted = {
        "wandb": theirs.get("wandb_project") or theirs.get("use_wandb"),
        "tensorboard": theirs.get("use_tensorboard"),
    }
    ours: dict[str, Any] = (
        {"train.report_to": names} if (names := [name for name in wanted if wanted[name]]) else {}
    )
    env = {
        key.upper(): theirs[key] for key in ("wandb_project", "wandb_entity", "wandb_mode") if theirs.get(key)
    }
    return ours | {f"compute.env.{name}": value for name, value in env.items()}


def _differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    found = ["output_dir: the run's files go under NBFINETUNE_HOME."] if "output_dir" in theirs else []
    found += [] if ours.keys() & {"compute.gpus", "compute.processes"} else [ONE_GPU]
    if theirs.get("chat_template") not in (None, "tokenizer_default") and "chat_template" not in ours:
        found.append(f"chat_template: the model's own stands in for {theirs['chat_template']}.")
    if "excess_length_strategy" not in theirs:
        found.append("sequence_len: a longer row loses its end, and is not dropped.")
    return found
