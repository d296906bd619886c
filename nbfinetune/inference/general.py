"""Measures how far a run has moved the model on prompts that have nothing to do with its data."""

from typing import Any

import numpy as np

from nbfinetune.model.prompts import asking
from nbfinetune.model.result import Result
from nbfinetune.progress import progress
from nbfinetune.runs.files import read_json, write_json

# Model-written. They span what a fine-tune most often wears away: facts, sums, code, languages and manners.
PROMPTS = (
    "What is the capital of Australia?",
    "Explain in two sentences why the sky is blue.",
    "A train covers 180 km in 2 hours. What is its average speed?",
    "What is 17 times 6?",
    "Write a Python function that reverses a string.",
    "Translate into French: The shop opens at nine.",
    "¿Cuáles son los planetas más cercanos al Sol?",
    "Write a short poem about rain.",
    "List three tips for sleeping better.",
    "Rewrite this politely: Send me the report now.",
    "Who painted the Mona Lisa, and in which century?",
    "I failed my exam and feel awful. What should I do?",
    "What is the difference between a virus and a bacterium?",
    "Tom is taller than Ann, and Ann is taller than Sam. Who is the shortest?",
    "Give me a simple recipe for pancakes.",
    "Hello! How are you today?",
)
_TOKENS = 32
_LIKELIEST = 256  # of the base's tokens at each place. All others count as one.


def on_general_prompts(result: Result) -> list[dict[str, Any]]:
    """Each prompt's `base` and `tuned` answer, and the mean KL divergence of a token of the base's."""
    if (done := read_json(kept := result.folder.exports / f"drift-{result.digest[:16]}.json")) is None:
        write_json(kept, done := _asked(result))
    return done


def _asked(result: Result) -> list[dict[str, Any]]:
    from nbfinetune.inference.generator import greedy
    from nbfinetune.model.scoring import base_and_tuned, tokenizer_of

    progress(f"Asking both models {len(PROMPTS)} general prompts.")
    tokenizer = tokenizer_of(result)
    prompts = [asking(result.plan, tokenizer, None, [text], [[]], None) for text in PROMPTS]
    of_base: list[tuple[list[int], np.ndarray, np.ndarray]] = []
    done: list[dict[str, Any]] = [{"prompt": text} for text in PROMPTS]

    def work(model: Any, name: str) -> None:
        for n, answer in enumerate(greedy(model, prompts, result.stops, _TOKENS)):
            done[n][name] = tokenizer.decode(answer, skip_special_tokens=True)
            if name == "base":
                chances = _chances(model, prompts[n], answer)
                tokens = np.argsort(-chances)[:, :_LIKELIEST].copy()
                of_base.append((answer, np.take_along_axis(chances, tokens, 1), tokens))
            else:
                written, before, tokens = of_base[n]
                done[n]["kl"] = _kl(
                    before, np.take_along_axis(_chances(model, prompts[n], written), tokens, 1)
                )

    base_and_tuned(result, work)
    return done


def _chances(model: Any, prompt: list[int], answer: list[int]) -> np.ndarray:
    """Of each token at each place of the answer, and after it if it has ended."""
    import torch

    ids = torch.tensor([prompt + answer[: _TOKENS - 1]], device=model.device)
    count = ids.shape[1] - len(prompt) + 1
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=count).logits[0, -count:]
    return logits.cpu().double().softmax(-1).numpy()


def _kl(base: np.ndarray, tuned: np.ndarray) -> float:
    p, q = (np.column_stack([x, 1 - x.sum(1)]).clip(min=1e-12) for x in (base, tuned))
    return max(float((p * np.log(p / q)).sum(1).mean()), 0.0)
