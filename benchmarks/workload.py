"""The reference workload: LoRA on a model of a published one's shape, with random weights.

    python benchmarks/workload.py SHAPE FOLDER

A step is 8 conversations of log-normal length (mean about 570 tokens, cut at 2048), with the last
75% of each trained. The speed is real tokens, with no padding, a second, after the warm-up steps.
The work `dpo` has 4 pairs of such rows in a step, and `16k` and `100k` have one row of that many tokens.
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

STEPS, WARMUP, ROWS_PER_STEP, MAX_LENGTH, VOCABULARY = 30, 10, 8, 2048, 128256
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LONG_ROWS = {"16k": 16_384, "100k": 100_000}
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _shape(kind: str, *sizes: int, vocab: int = VOCABULARY, tied: bool = True, **more: Any) -> dict[str, Any]:
    keys = {"model_type": kind, "vocab_size": vocab, "tie_word_embeddings": tied}
    return keys | dict(zip(_SIZES, sizes, strict=True)) | more


SHAPES = {
    "tiny": _shape("llama", 64, 128, 2, 4, 2),
    "small": _shape("llama", 512, 1536, 8, 8, 2),
    "1b": _shape("llama", 2048, 8192, 16, 32, 8),
    "3b": _shape("llama", 3072, 8192, 28, 24, 8),
    "8b": _shape("llama", 4096, 14336, 32, 32, 8, tied=False),
    "qwen3-4b": _shape("qwen3", 2560, 9728, 36, 32, 8, vocab=151936, head_dim=128),
    "qwen3.5-4b": _shape(
        "qwen3_5_text", 2560, 9216, 32, 16, 4, vocab=248320, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
    ),
    "qwen3-30b-12-layers": _shape(
        "qwen3_moe", 2048, 6144, 12, 32, 4, vocab=151936, tied=False, head_dim=128, num_experts=128,
        num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    ),
    "gemma3-4b": _shape(
        "gemma3_text", 2560, 10240, 34, 8, 4, vocab=262208, head_dim=256, sliding_window=1024
    ),
    "gemma4-e4b": _shape(
        "gemma4_text", 2560, 10240, 42, 8, 2, vocab=262144, head_dim=256, global_head_dim=512,
        sliding_window=512, num_kv_shared_layers=18, hidden_size_per_layer_input=256,
        final_logit_softcapping=30.0,
    ),
    "gpt-oss-20b": _shape(
        "gpt_oss", 2880, 2880, 24, 64, 8, vocab=201088, tied=False, head_dim=64, num_local_experts=32,
        num_experts_per_tok=4, sliding_window=128,
    ),
    "lfm2.5-1.2b": _shape("lfm2", 2048, 12288, 16, 32, 8, vocab=65536, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
}  # fmt: skip


def targets(shape: str | None) -> list[str]:
    """The layers that get an adapter. For a mixture of experts these names include the experts."""
    if shape in SHAPES and SHAPES[shape]["model_type"] == "lfm2":
        return [*TARGETS[:3], "in_proj", "out_proj", "w1", "w2", "w3"]
    return TARGETS


def text(draw: Any, length: int, vocabulary: int) -> str:
    """Of that many tokens. `draw` is NumPy's generator."""
    words = draw.zipf(1.2, length) % (vocabulary - len(_SPECIAL)) + len(_SPECIAL)
    return " ".join(f"w{word}" for word in words)


def examples(work: str = "sft", vocabulary: int = VOCABULARY) -> list[dict[str, Any]]:
    import numpy as np

    draw = np.random.default_rng(3407)
    lengths = draw.lognormal(6.15, 0.65, STEPS * ROWS_PER_STEP).clip(32, MAX_LENGTH).astype(int)

    def turn(role: str, length: int) -> list[dict[str, str]]:
        return [{"role": role, "content": text(draw, length, vocabulary)}]

    rows: list[dict[str, Any]] = []
    for length in [LONG_ROWS[work]] * STEPS if work in LONG_ROWS else lengths:
        if work == "dpo":  # each turn gets two more tokens from the template
            answers = {side: turn("assistant", length - length // 4 - 2) for side in ("chosen", "rejected")}
            rows.append({"prompt": turn("user", length // 4 - 2), **answers})
        else:
            ids = (draw.zipf(1.2, length) % (vocabulary - 3) + 3).tolist()
            rows.append({"input_ids": ids, "labels": [-100] * (length // 4) + ids[length // 4 :]})
    return rows


def tokens_in(row: dict[str, Any]) -> int:
    """A pair's prompt counts twice."""
    if "input_ids" in row:
        return len(row["input_ids"])
    return sum(len(row[key][0]["content"].split()) + 2 for key in ("prompt", "chosen", "prompt", "rejected"))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_examples(path: Path, work: str = "sft", vocabulary: int = VOCABULARY) -> None:
    write_rows(path, examples(work, vocabulary))


def speeds(step_ends: list[float], step_tokens: list[int]) -> dict[str, int]:
    """The typical step's rate, which a late compilation does not move, and the mean rate."""
    first = min(WARMUP, len(step_ends) - 1)
    rates = [step_tokens[n] / (step_ends[n] - step_ends[n - 1]) for n in range(first, len(step_ends))]
    mean = sum(step_tokens[first:]) / (step_ends[-1] - step_ends[first - 1])
    return {"tokens_per_s": round(statistics.median(rates)), "mean_tokens_per_s": round(mean)}


def config_of(shape: str, **changes: Any) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**SHAPES[shape] | changes, **SPECIAL_IDS, max_position_embeddings=131072)


def at_random(auto_class: Any, config: Any) -> Any:
    import torch

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return auto_class.from_config(config, dtype=torch.bfloat16)


def random_model(shape: str, **changes: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return at_random(AutoModelForCausalLM, config_of(shape, **changes))


def tokenizer_of(vocabulary: int) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*_SPECIAL, *(f"w{i}" for i in range(len(_SPECIAL), vocabulary))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w5"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special)


def write_model(shape: str, folder: Path) -> None:
    random_model(shape).save_pretrained(folder)
    tokenizer_of(SHAPES[shape]["vocab_size"]).save_pretrained(folder)


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]))
