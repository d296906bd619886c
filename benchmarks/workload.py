"""The reference workload: LoRA on a model of Llama 3's shape with random weights.

    python benchmarks/workload.py SHAPE FOLDER

A step is 8 conversations of log-normal length (mean about 570 tokens, cut at 2048), with the last
75% of each trained. The speed is real tokens, with no padding, a second, after the warm-up steps.
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

STEPS, WARMUP, ROWS_PER_STEP, MAX_LENGTH, VOCABULARY = 30, 10, 8, 2048, 128256
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SHAPES = {  # hidden size, MLP size, layers, heads, key/value heads, tied embeddings
    "tiny": (64, 128, 2, 4, 2, True),
    "small": (512, 1536, 8, 8, 2, True),
    "1b": (2048, 8192, 16, 32, 8, True),
    "3b": (3072, 8192, 28, 24, 8, True),
    "8b": (4096, 14336, 32, 32, 8, False),
}


def examples() -> list[dict[str, list[int]]]:
    import numpy as np

    draw = np.random.default_rng(3407)
    rows = []
    for length in draw.lognormal(6.15, 0.65, STEPS * ROWS_PER_STEP).clip(32, MAX_LENGTH).astype(int):
        ids = (draw.zipf(1.2, length) % (VOCABULARY - 3) + 3).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (length // 4) + ids[length // 4 :]})
    return rows


def write_examples(path: Path) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in examples()))


def speeds(step_ends: list[float], step_tokens: list[int]) -> dict[str, int]:
    """The typical step's rate, which a late compilation does not move, and the mean rate."""
    first = min(WARMUP, len(step_ends) - 1)
    rates = [step_tokens[n] / (step_ends[n] - step_ends[n - 1]) for n in range(first, len(step_ends))]
    mean = sum(step_tokens[first:]) / (step_ends[-1] - step_ends[first - 1])
    return {"tokens_per_s": round(statistics.median(rates)), "mean_tokens_per_s": round(mean)}


def random_model(shape: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    hidden, mlp, layers, heads, kv_heads, tied = SHAPES[shape]
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
        max_position_embeddings=131072,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_model(shape: str, folder: Path) -> None:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    random_model(shape).save_pretrained(folder)
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCABULARY))]
    vocabulary = models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w3")
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(vocabulary), pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]))
