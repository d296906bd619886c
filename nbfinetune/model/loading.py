"""Loads the base model and gives it its adapter."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nbfinetune.compat import keep_four_bits_trainable
from nbfinetune.errors import InputError
from nbfinetune.model.lora_targets import Targets, token_rows, tower_modules
from nbfinetune.model.missing_weights import refuse_missing
from nbfinetune.model.served import fully_unpacked, published_class, unpacking
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Lora, Recipe
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.runs.folder import RunFolder

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _task_config(plan: Plan) -> dict[str, Any]:
    if not TASKS[plan.task].classifies:
        return {}
    names = plan.data["label_names"]
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        "pad_token_id": plan.data["pad_token_id"],
        "problem_type": "single_label_classification",
    }


def class_and_config(folder: Path, recipe: Recipe, plan: Plan) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    trust = recipe.trust_remote_code
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    config.update(_task_config(plan))
    if TASKS[plan.task].classifies:
        config.get_text_config().pad_token_id = plan.data["pad_token_id"]
        cls = AutoModelForSequenceClassification
    else:
        cls = published_class(config) if plan.version > 1 else AutoModelForCausalLM
    return cls, config


@contextmanager
def _refusing_other_kinds(plan: Plan) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "Unrecognized configuration class" in str(error):
            raise InputError(
                f"model: {plan.model_name} is not a kind of model that the task {plan.task} can train. "
                "Choose a decoder-only language model."
            ) from None
        raise


def empty_model(folder: Path, recipe: Recipe, plan: Plan, **options: Any) -> Any:
    """The model's layers, with no weights."""
    cls, config = class_and_config(folder, recipe, plan)
    if unpacking(config):
        del config.quantization_config
    with torch.device("meta"), _refusing_other_kinds(plan):
        return cls.from_config(config, trust_remote_code=recipe.trust_remote_code, **options)


def with_unpacking(config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """For `from_pretrained`, which must get `config` too. In 4 bits, MXFP4 experts stay packed."""
    if unpacking(config) and "quantization_config" in options:
        del config.quantization_config
    return options | unpacking(config)


def load_base(folder: Path, recipe: Recipe, plan: Plan, is_new_run: bool = False, **options: Any) -> Any:
    """A new run refuses files that lack weights. What an earlier version has trained on them still opens."""
    cls, config = class_and_config(folder, recipe, plan)
    if TASKS[plan.task].classifies:
        options["ignore_mismatched_sizes"] = True  # the model may have a head for other labels
    options = with_unpacking(config, options)
    with _refusing_other_kinds(plan):
        model, report = cls.from_pretrained(
            folder,
            config=config,
            trust_remote_code=recipe.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if is_new_run:
        refuse_missing(
            model, report, plan.model_name, bool(plan.data.get("images")), TASKS[plan.task].classifies
        )
    return keep_four_bits_trainable(fully_unpacked(model))


def load_published(weights: Path, config: Any, name: object, **options: Any) -> Any:
    """A model that is not trained, such as a teacher or a judge. Errors call it `name`."""
    model, report = published_class(config).from_pretrained(
        weights, config=config, output_loading_info=True, **options
    )
    refuse_missing(model, report, name)
    return fully_unpacked(model)


def lora_settings(lora: Lora) -> dict[str, Any]:
    """Keyword arguments for PEFT's LoraConfig."""
    alpha = lora.lora_alpha or lora.r
    return {
        "r": lora.r,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": lora.lora_dropout,
        "target_modules": "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules,
        "modules_to_save": lora.modules_to_save or None,
        "use_rslora": lora.use_rslora,
        "use_dora": lora.use_dora,
        "init_lora_weights": lora.init_lora_weights,
    }


def four_bits(compute_dtype: torch.dtype | str, experts: bool = False) -> Any:
    """`compute_dtype` may be Transformers' `auto`, which is for a GPU."""
    from transformers import BitsAndBytesConfig

    from nbfinetune.model.four_bit_experts import with_experts

    if compute_dtype == "auto":
        compute_dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )
    return with_experts(config) if experts else config


def load_frozen(folder: RunFolder, recipe: Recipe, plan: Plan, device: torch.device) -> Any:
    """The base model as training needs it."""
    from transformers import set_seed

    options: dict[str, Any] = {"dtype": DTYPES[plan.precision] if recipe.lora else torch.float32}
    if device.type != "cpu" or recipe.load_in_4bit:
        options["device_map"] = {"": device}
    if recipe.load_in_4bit:
        options["quantization_config"] = four_bits(DTYPES[plan.precision], plan.engine == "fast")
    if plan.engine == "fast":  # it has its own, and was checked against the model's plain code
        options["use_kernels"] = False
    set_seed(recipe.train.seed)
    return load_base(plan.base_dir(folder), recipe, plan, not whole_checkpoints(folder), **options)


def made_trainable(base: Any, folder: RunFolder, recipe: Recipe, plan: Plan) -> Any:
    """The model as training starts: what is trained in fp32, what is frozen in the plan's precision."""
    from transformers import set_seed

    set_seed(recipe.train.seed)
    return trainables_in_fp32(with_adapter(base, folder, recipe, plan).train())


def load_trainable(folder: RunFolder, recipe: Recipe, plan: Plan, device: torch.device) -> Any:
    return made_trainable(load_frozen(folder, recipe, plan, device), folder, recipe, plan)


def empty_trainable(folder: RunFolder, recipe: Recipe, plan: Plan) -> Any:
    """The layers and types that `load_trainable` gives, with no weights."""
    dtype = DTYPES[plan.precision] if recipe.lora else torch.float32
    model = empty_model(plan.base_dir(folder), recipe, plan, dtype=dtype)
    return trainables_in_fp32(with_adapter(model, folder, recipe, plan).to("meta").train())


def with_adapter(model: Any, folder: RunFolder, recipe: Recipe, plan: Plan) -> Any:
    from peft import LoraConfig

    from nbfinetune.model.adapter_files import load_adapter

    lora = recipe.lora
    if folder.first_adapter.is_dir():
        config = LoraConfig.from_pretrained(folder.first_adapter)
        if lora and "lora_dropout" in lora.model_fields_set:
            config.lora_dropout = lora.lora_dropout
        model = load_adapter(model, folder.first_adapter, config=config, is_trainable=True)
        if lora:
            return with_full_names(model)
        model = model.merge_and_unload().requires_grad_(True)
    elif lora:
        return with_new_adapter(model, lora, plan)
    return freeze_towers(model) if plan.version > 1 else model


def freeze_towers(model: Any) -> Any:
    """Text gives them no gradient, which several ranks would wait for."""
    for module in tower_modules(model):
        module.requires_grad_(False)
    return model


def with_new_adapter(model: Any, lora: Lora, plan: Plan, **more: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    settings = lora_settings(lora) | more
    if plan.version > 1:
        targets = Targets.of(model, lora)
        settings |= {key: names for key, names in asdict(targets).items() if names}
        settings["target_modules"] = targets.target_modules  # also if only experts are adapted
    if TASKS[plan.task].classifies:
        # Layers that pretraining lacked start at random, so the adapter must hold them whole.
        body = model.base_model
        new = [
            name for name, child in model.named_children() if child is not body and list(child.parameters())
        ]
        new += ["pooler"] if getattr(body, "pooler", None) else []
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": [*(settings["modules_to_save"] or []), *new]}
    else:
        settings["task_type"] = "CAUSAL_LM"
    if plan.trained_token_ids:
        settings["trainable_token_indices"] = token_rows(model, plan.trained_token_ids)
    return with_full_names(get_peft_model(model, LoraConfig(**settings)))


def with_full_names(model: Any) -> Any:
    """PEFT shortens the names. On loading it would take a short `gate_proj` for the experts' too."""
    if (config := model.peft_config["default"]).target_parameters:
        config.target_modules = set(model.targeted_module_names)
    return model


def rope_switch(config: Any) -> float:
    """The length above which a model with longrope, such as Phi-3.5, gives a whole batch other positions."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def is_mixer(module: torch.nn.Module) -> bool:
    """Short convolutions, the gated delta rule and Mamba carry state along a row, and all convolve."""
    return (
        not _convolves(module)
        and not isinstance(module, torch.nn.ModuleDict)
        and any(map(_convolves, module.children()))
    )


def _convolves(module: Any) -> bool:
    """PEFT may have wrapped it."""
    inner = getattr(module, "original_module", None) or getattr(module, "base_layer", module)
    return isinstance(inner, torch.nn.Conv1d)


def trainables_in_fp32(model: Any) -> Any:
    """In 16 bits most of an optimizer's updates are lost to rounding."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model
