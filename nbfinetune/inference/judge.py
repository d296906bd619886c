"""A local model as the judge of pairs of answers."""

from pathlib import Path

import torch
import transformers

from nbfinetune.errors import InputError
from nbfinetune.model.adapter_files import load_adapter
from nbfinetune.model.loading import load_published
from nbfinetune.model.served import placement, prompt_tokens, unpacking
from nbfinetune.plan.hub import fetch_model, fetch_weights
from nbfinetune.progress import Occasional


def check(model: str) -> None:
    files = fetch_model(model)
    if not transformers.AutoTokenizer.from_pretrained(files.tokenizer).chat_template:
        raise InputError(f"judge: {model} has no chat template. Use an instruct model.")


@torch.no_grad()
def verdicts(model: str, questions: list[str]) -> list[str]:
    """Whichever of A and B it is likelier to begin its reply with. So even a small model gives a verdict."""
    files, report = fetch_model(model), Occasional()
    own: Path = files.base
    weights = fetch_weights(files.name, files.commit, own) if own == files.pretrained else own
    config = transformers.AutoConfig.from_pretrained(weights)
    judge = load_published(weights, config, model, **unpacking(config), **placement(weights))
    judge = (load_adapter(judge, files.adapter) if files.adapter else judge).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(files.tokenizer)
    letters = [tokenizer(letter, add_special_tokens=False)["input_ids"][-1] for letter in "AB"]
    context, found = getattr(config.get_text_config(), "max_position_embeddings", None), []
    for done, question in enumerate(questions):
        report(f"The judge has compared {done} of {len(questions)} pairs.")
        ids = prompt_tokens(tokenizer, [{"role": "user", "content": question}], enable_thinking=False)
        if context and len(ids) > context:
            raise InputError(
                f"judge: a pair of answers takes {len(ids):,} tokens, and {model} reads {context:,}."
            )
        logits = judge(
            input_ids=torch.tensor([ids], device=judge.device), use_cache=False, logits_to_keep=1
        ).logits
        found.append("AB"[int(logits[0, -1, letters].argmax())])
    return found
