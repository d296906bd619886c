"""What a user of TRL or Transformers would write, for the rows of a run, in the run's order."""

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

from nbfinetune.data.store.rows import IGNORED, open_rows
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe.tasks import objective_name
from nbfinetune.runs.folder import RunFolder


def _texts(tokenizer, row):
    """The prompt, and the answer without the stop token, which these trainers add."""
    start = int(np.argmax(row["labels"] != IGNORED))
    answer = row["labels"][row["labels"] != IGNORED]
    return tokenizer.decode(row["input_ids"][:start]), tokenizer.decode(answer).removesuffix("<|end|>")


def _pairs(tokenizer, examples):
    sides = [(_texts(tokenizer, pair["chosen"]), _texts(tokenizer, pair["rejected"])) for pair in examples]
    return [{"prompt": prompt, "chosen": good, "rejected": bad} for (prompt, good), (_, bad) in sides]


def _sft(model, tokenizer, examples, settings):
    rows = Dataset.from_list([{key: ids.tolist() for key, ids in row.items()} for row in examples])
    arguments = trl.SFTConfig(**settings, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def _classify(model, tokenizer, examples, settings):
    rows = [{"input_ids": row["input_ids"].tolist(), "label": row["label"]} for row in examples]
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def _dpo(model, tokenizer, examples, settings):
    rows, arguments = Dataset.from_list(_pairs(tokenizer, examples)), trl.DPOConfig(**settings)
    return trl.DPOTrainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer)


def _simpo(model, tokenizer, examples, settings):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    rows, arguments = Dataset.from_list(_pairs(tokenizer, examples)), CPOConfig(**settings, cpo_alpha=0)
    return CPOTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def _orpo(model, tokenizer, examples, settings):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    del settings["loss_type"]
    rows, arguments = Dataset.from_list(_pairs(tokenizer, examples)), ORPOConfig(**settings)
    return ORPOTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def _kto(model, tokenizer, examples, settings):
    names, arguments = ("prompt", "completion", "label"), trl.KTOConfig(**settings)
    rows = [dict(zip(names, (*_texts(tokenizer, row), bool(row["label"])), strict=True)) for row in examples]
    # This trainer shuffles the rows once, so it is given them in the order that this undoes.
    order = list(Dataset.from_dict({"n": range(len(rows))}).shuffle(seed=arguments.seed)["n"])
    rows = Dataset.from_list(rows).select(np.argsort(order))
    return trl.KTOTrainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer)


TRAINERS = {"sft": _sft, "classify": _classify, "dpo": _dpo, "simpo": _simpo, "orpo": _orpo, "kto": _kto}


def reference_log(run):
    """The trainer's log of each step."""
    recipe, plan, train = run.recipe, Plan.of(RunFolder(run.folder)), run.recipe.train
    stored = open_rows(run.folder / "data/train.arrow", plan.task)
    set_seed(train.seed)
    if labels := plan.data["label_names"]:
        model = AutoModelForSequenceClassification.from_pretrained(recipe.model, num_labels=len(labels))
    else:
        model = AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.float32)
    set_seed(train.seed)
    if recipe.lora:
        config = {"target_modules": "all-linear", "task_type": "SEQ_CLS" if labels else "CAUSAL_LM"}
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, **config))
    settings = train.passed_through | {"max_steps": plan.max_steps, "learning_rate": plan.learning_rate}
    settings |= {"per_device_train_batch_size": plan.global_batch, "train_sampling_strategy": "sequential"}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    settings |= {"logging_steps": 1, "output_dir": run.folder / "reference", "disable_tqdm": True}
    tokenizer = AutoTokenizer.from_pretrained(recipe.model, bos_token=None)
    examples = [stored[index] for index in range(len(stored))]
    trainer = TRAINERS[objective_name(plan.task, train)](model, tokenizer, examples, settings)
    trainer.train()
    return {entry["step"]: entry for entry in trainer.state.log_history if "loss" in entry}
