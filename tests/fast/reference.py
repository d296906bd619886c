"""The stock model under autograd, one row at a time: what the fast step is compared with."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.5] * 6,
    "long_factor": [4.0] * 6,
    "partial_rotary_factor": 0.75,
}
_SOME_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 24}),
    "qwen2": ("qwen2", _SOME_LAYERS_SLIDE),
    "qwen3": ("qwen3", {**_SOME_LAYERS_SLIDE, "head_dim": 32}),
    "phi3": (
        "phi3",
        {"sliding_window": 9, "original_max_position_embeddings": 512, "rope_parameters": _LONGROPE},
    ),
}


def adapted(model, lora):
    """With random adapters, norms and biases: their first values would hide faults."""
    torch.manual_seed(1)
    if lora is not None:
        model = get_peft_model(
            model, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | lora)
        )
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name or parameter.ndim == 1:
            parameter.data += (torch.randn(parameter.shape) * 0.1).to(parameter)
    return model.train()


def random_rows(lengths=(37, 2, 70, 21), words=tiny.VOCABULARY):
    draw, rows = np.random.default_rng(0), []
    for length in lengths:
        ids = draw.integers(1, words, length)
        trained = draw.random(length) < 0.6
        trained[1] = True
        rows.append({"input_ids": ids, "labels": np.where(trained, ids, -100)})
    return rows


def stock_gradients(model, rows):
    terms, total = sum(int((row["labels"][1:] >= 0).sum()) for row in rows), 0.0
    for row in rows:
        ids, labels = (torch.from_numpy(row[key]).to(model.device) for key in ("input_ids", "labels"))
        loss = torch.nn.functional.cross_entropy(
            model(input_ids=ids[None]).logits[0, :-1].float(), labels[1:], reduction="sum"
        )
        (loss / terms).backward()
        total += loss.item() / terms
    return total, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def gradient_errors(actual, expected):
    """Each parameter's error is relative to its own gradient."""
    assert actual.keys() == expected.keys()
    # The floor is for a key's bias, whose true gradient is all but zero.
    floor = 1e-3 * torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    return {
        name: float((actual[name] - x).norm() / x.norm().clamp(min=floor)) for name, x in expected.items()
    }


def assert_same_gradients(actual, expected, tolerance):
    assert abs(actual[0] - expected[0]) <= tolerance * expected[0]
    for name, error in gradient_errors(actual[1], expected[1]).items():
        assert error <= tolerance, f"{name} is off by {error:.2g}"
