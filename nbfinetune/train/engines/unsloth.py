"""The `unsloth` engine: Unsloth's model, and TRL's loss, which Unsloth patches on import."""

import contextlib
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

# isort: off
from unsloth import FastLanguageModel  # before TRL, Transformers and PEFT

from peft import LoraConfig, set_peft_model_state_dict
from peft.utils import load_peft_weights
# isort: on

from nbfinetune.errors import InputError
from nbfinetune.model.loading import DTYPES, freeze_towers, lora_settings, with_full_names
from nbfinetune.model.lora_targets import Targets, tower_modules
from nbfinetune.model.missing_weights import refusing_missing
from nbfinetune.recipe import Lora
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.train.job import Job

_LLAMAS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def load(job: Job) -> Any:
    folder, recipe, plan = job.folder, job.recipe, job.plan
    goes_on = folder.first_adapter.is_dir()
    checkpointing = "unsloth" if plan.gradient_checkpointing else False
    # Unsloth leaves files in the current folder, which is the user's.
    with contextlib.chdir(job.attempt.path):
        with contextlib.nullcontext() if whole_checkpoints(folder) else refusing_missing(plan.model_name):
            model, _ = FastLanguageModel.from_pretrained(
                str(plan.base_dir(folder)),
                tokenizer_name=str(folder.tokenizer),
                use_exact_model_name=True,
                max_seq_length=plan.pack_length(recipe.train),
                dtype=DTYPES[plan.precision],
                load_in_4bit=recipe.load_in_4bit,
                full_finetuning=not recipe.lora,
                device_map={"": job.device.torch_device.index},
                trust_remote_code=recipe.trust_remote_code,
                use_gradient_checkpointing=checkpointing,
                random_state=recipe.train.seed,
            )
        if recipe.lora:
            model = _with_adapter(model, job, recipe.lora, checkpointing)
        elif plan.version > 1:
            freeze_towers(model)
    if goes_on:
        set_peft_model_state_dict(model, load_peft_weights(str(folder.first_adapter), "cpu"))
    FastLanguageModel.for_training(model, use_gradient_checkpointing=checkpointing)
    return model


def _with_adapter(model: Any, job: Job, lora: Lora, checkpointing: str | bool) -> Any:
    settings = lora_settings(lora)
    if job.folder.first_adapter.is_dir():
        earlier = LoraConfig.from_pretrained(job.folder.first_adapter)
        kept = settings.keys() - (lora.model_fields_set & {"lora_dropout"})
        settings |= {key: getattr(earlier, key) for key in kept}
        names = [*earlier.target_modules, *(earlier.target_parameters or [])]
        settings["target_modules"] = names if job.plan.version > 1 else _short(earlier.target_modules)
        lora = lora.model_copy(
            update={"target_modules": names, "modules_to_save": earlier.modules_to_save or []}
        )
    settings |= {"use_gradient_checkpointing": checkpointing, "random_state": job.recipe.train.seed}
    if job.plan.version < 2:
        return FastLanguageModel.get_peft_model(
            model, **{k: v for k, v in settings.items() if v != "all-linear"}
        )

    wanted = Targets.of(model, lora)
    if tower_modules(model) or wanted.target_parameters or not set(_short(wanted.target_modules)) <= _LLAMAS:
        # With that switch Unsloth takes the names as they are, and does not choose among them.
        settings |= asdict(wanted) | {"finetune_vision_layers": True}
    else:
        settings["target_modules"] = _short(wanted.target_modules)  # its quick paths go by these
    model = FastLanguageModel.get_peft_model(model, **settings)
    adapted = {*model.targeted_module_names, *model.targeted_parameter_names}
    if differing := sorted(adapted ^ {*wanted.target_modules, *wanted.target_parameters}):
        raise InputError(
            f"engine: unsloth adapts other layers than those asked for: {differing[0]}. Use `engine: trl`."
        )
    return with_full_names(model)


def _short(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})
