"""Answers prompts with a run's base model and with its tuned one."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from nbfinetune.errors import InputError
from nbfinetune.plan.hub import fetch_weights
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.worker.export.merge import base_weights
from nbfinetune.worker.model import DTYPES, load_base

_BATCH = 32


def chat(run: str, prompts: list[str], system: str | None, max_new_tokens: int) -> list[tuple[str, str]]:
    folder = RunFolder(Path(run))
    recipe, plan = folder.recipe(), Plan.of(folder)
    if plan.task == "classify":
        raise InputError(f"The run {folder.name} trained a classifier, which does not chat.")
    tokenizer = AutoTokenizer.from_pretrained(folder.output, trust_remote_code=recipe.trust_remote_code)
    stops = read_json(folder.output / "generation_config.json")["eos_token_id"] or []
    rows = [_prompt_tokens(tokenizer, plan, prompt, system) for prompt in prompts]
    on_gpu = plan.device == "cuda" and torch.cuda.is_available()
    options = {"dtype": DTYPES[plan.precision], "device_map": "auto"} if on_gpu else {"dtype": torch.float32}

    def answers(model: Any) -> list[str]:
        return (
            tokenizer.batch_decode(_generate(model, rows, stops, max_new_tokens), skip_special_tokens=True)
            if rows
            else []
        )

    pretrained = fetch_weights(plan.model_name, plan.model_commit, Path(plan.model_dir))
    model = load_base(pretrained, recipe, plan, **options)
    before = answers(model)
    weights = base_weights(folder, plan) if recipe.lora else folder.output
    if weights != pretrained:
        del model
        model = load_base(weights, recipe, plan, **options)
    if recipe.lora:
        model = PeftModel.from_pretrained(model, folder.output)
    return list(zip(before, answers(model), strict=True))


def _prompt_tokens(tokenizer: Any, plan: Plan, prompt: str, system: str | None) -> list[int]:
    """A model that was trained on plain text gets the prompt as the text to go on with."""
    if not tokenizer.chat_template or (
        plan.task == "text" and system is None and "text" in plan.data["format"]
    ):
        return tokenizer(f"{system}\n\n{prompt}" if system else prompt)["input_ids"]
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _generate(model: Any, rows: list[list[int]], stops: list[int], limit: int) -> list[list[int]]:
    pad, answers = stops[0] if stops else 0, []
    for start in range(0, len(rows), _BATCH):
        batch = rows[start : start + _BATCH]
        width = max(map(len, batch))
        ids = torch.tensor([[pad] * (width - len(row)) + row for row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
        generated = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=limit,
            do_sample=False,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=stops or None,
            pad_token_id=pad,
        )
        for tokens in generated[:, width:].tolist():
            answers.append(tokens[: next((i for i, token in enumerate(tokens) if token in stops), None)])
    return answers
