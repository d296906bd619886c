"""The `unsloth` engine: Unsloth's model in the `trl` engine's trainer, which Unsloth patches on import."""

import contextlib
from typing import Any

# isort: off
from unsloth import FastLanguageModel  # before TRL, Transformers and PEFT

from peft import LoraConfig, set_peft_model_state_dict
from peft.utils import load_peft_weights
# isort: on

from nbfinetune.recipe import Lora
from nbfinetune.worker.compat import tell_unsloth_rows_are_cut
from nbfinetune.worker.engines.trl import sft_trainer, trainer_inputs
from nbfinetune.worker.job import Job
from nbfinetune.worker.lora_targets import tower_modules
from nbfinetune.worker.model import DTYPES, freeze_towers, has_experts, lora_settings, target_settings


def build_trainer(job: Job) -> Any:
    folder, recipe, plan = job.folder, job.recipe, job.plan
    goes_on = folder.first_adapter.is_dir()
    checkpointing = "unsloth" if plan.gradient_checkpointing else False
    # Unsloth leaves files in the current folder, which is the user's.
    with contextlib.chdir(job.attempt.path):
        model, _ = FastLanguageModel.from_pretrained(
            str(plan.base_dir(folder)),
            tokenizer_name=str(folder.tokenizer),
            use_exact_model_name=True,
            max_seq_length=plan.pack_length(recipe.train),
            dtype=DTYPES[plan.precision],
            load_in_4bit=recipe.load_in_4bit,
            full_finetuning=not recipe.lora,
            device_map={"": job.group.device.index},
            trust_remote_code=recipe.trust_remote_code,
            use_gradient_checkpointing=checkpointing,
            random_state=recipe.train.seed,
        )
        if recipe.lora:
            model = FastLanguageModel.get_peft_model(
                model,
                use_gradient_checkpointing=checkpointing,
                random_state=recipe.train.seed,
                **_adapter_settings(job, recipe.lora, model),
            )
        elif plan.version > 1:
            freeze_towers(model)
    if goes_on:
        set_peft_model_state_dict(model, load_peft_weights(str(folder.first_adapter), "cpu"))
    inputs = trainer_inputs(job, model)
    tell_unsloth_rows_are_cut(inputs["train_dataset"], plan.pack_length(recipe.train))
    return sft_trainer(job, inputs)


def _adapter_settings(job: Job, lora: Lora, model: Any) -> dict[str, Any]:
    settings = lora_settings(lora)
    if job.folder.first_adapter.is_dir():
        earlier = LoraConfig.from_pretrained(job.folder.first_adapter)
        kept = settings.keys() - (lora.model_fields_set & {"lora_dropout"})
        settings |= {key: getattr(earlier, key) for key in kept}
        settings["target_modules"] = sorted({name.rpartition(".")[2] for name in earlier.target_modules})
        lora = lora.model_copy(update={"target_modules": settings["target_modules"]})
    if job.plan.version > 1 and (tower_modules(model) or has_experts(model)):
        return settings | target_settings(model, lora)  # by itself Unsloth would adapt the towers too
    if settings["target_modules"] == "all-linear":
        # Unsloth's quick paths go by short names, and its default knows only Llama's.
        names = target_settings(model, lora)["target_modules"]
        settings["target_modules"] = sorted({name.rpartition(".")[2] for name in names})
    return settings
