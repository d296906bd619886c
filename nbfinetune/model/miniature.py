"""A model's architecture at a size that runs in a second, with random weights."""

import copy
import re
from typing import Any

import torch

_WIDTH = 64
_LENGTH = 16  # of windows, chunks and whatever else is large: short rows then reach them
VOCABULARY = 128
_FEWEST_LAYERS = 4
_SHARED = "num_kv_shared_layers"
_MOST_PARAMETERS = 60_000_000
# By key, the largest value. The first that matches counts, and None leaves a value as it is.
_LIMITS = {
    r"layer|depth|interval|_pattern|head_(dim|size)|rotary_dim|kv_channels|theta|_base|version|seed": None,
    r"vocab_size": VOCABULARY,
    r"max_position_embeddings$(?<!original_max_position_embeddings)|n_positions|n_ctx|max_seq_len": 256,
    r"per_tok|top_?k_experts|moe_(top)?k$": 2,
    r"(topk|n)_groups?$|shared_experts": 1,
    r"(key_value|kv)_heads": 2,
    r"heads?$|experts$": 4,
    r"hidden_size|embd|d_model|emb_dim|embed_dim|embedding_size|proj_dim|^dim$": _WIDTH,
    r"intermediate|ffn?_|inner": _WIDTH,
    r"image_size|patch_size": None,
    r"": _LENGTH,
}
_NOISE = r"drop|jitter|noise"


def _shrink(key: str, value: Any, in_tower: bool) -> Any:
    if isinstance(value, dict):
        in_tower = in_tower or bool(re.search("vis|audio|image|speech", key))
        return {name: _shrink(str(name), inner, in_tower) for name, inner in value.items()}
    if isinstance(value, float) and re.search(_NOISE, key):
        return 0.0
    if re.search(r"token_(id|index)", key):
        return 0 if key == "pad_token_id" else None if key == "eos_token_id" else 1
    if isinstance(value, list) and re.search("intermediate|heads|experts", key):
        return [_shrink(key.removesuffix("_per_layer"), each, in_tower) for each in value]
    if type(value) is not int:
        return value
    if in_tower and re.fullmatch("num_hidden_layers|depth", key):
        return 1
    name = key.removesuffix("_per_layer_input")
    limit = next(limit for pattern, limit in _LIMITS.items() if re.search(pattern, name))
    return min(value, limit or value)


def _with_fewer_layers(keys: dict[str, Any]) -> dict[str, Any]:
    """The first layers, as many as it takes to have one of each kind that the config describes."""
    layers, needed = keys.get("num_hidden_layers") or 0, [_FEWEST_LAYERS]
    by_layer = {key: value for key, value in keys.items() if isinstance(value, list) and len(value) == layers}
    kinds = list(map(str, zip(*by_layer.values(), strict=True)))
    needed += [kinds.index(kind) + 1 for kind in kinds]
    for key in keys.keys() - by_layer.keys() - {_SHARED}:
        if re.search("layer|interval|period|offset|pattern|dense|idx|freq|step", key):
            first = keys[key][0] if isinstance(keys[key], list) and keys[key] else keys[key]
            needed += [first + 1] if type(first) is int and first < layers else []
    count, sharing = max(needed), {}
    if keys.get(_SHARED):  # they are the last ones: one more of each type
        types = keys.get("layer_types") or [None]
        sharing = {_SHARED: max(map(types.index, types)) + 1}
        count += sharing[_SHARED]
    if count >= layers:
        return keys
    fewer: dict[str, Any] = {key: value[:count] for key, value in by_layer.items()}
    if own := keys.get("per_layer_config"):
        fewer["per_layer_config"] = {number: sizes for number, sizes in own.items() if int(number) < count}
    return keys | fewer | sharing | {"num_hidden_layers": count}


def small_config(config: Any) -> Any:
    """It keeps the kinds of layer, and the size of the attention heads."""
    keys = _shrink("", config.to_dict(), False)
    keys.pop("quantization_config", None)
    text = keys.get("text_config") or keys
    text["initializer_range"] = 0.1
    if (original := config.get_text_config().to_dict()).get("num_key_value_heads") == original.get(
        "num_attention_heads", 0
    ):
        text["num_key_value_heads"] = text["num_attention_heads"]
    for heads, size in (("mamba_n_heads", "mamba_d_head"), ("n_mamba_heads", "mamba_headdim")):
        if text.get(heads) and text.get(size):
            text[size] = (text.get("mamba_d_ssm") or text.get("mamba_expand", 2) * _WIDTH) // text[heads]
    fewer = _with_fewer_layers(text)
    try:
        return type(config).from_dict(copy.deepcopy(fewer if text is keys else keys | {"text_config": fewer}))
    except Exception:  # some other key names a layer that is gone
        return type(config).from_dict(keys)


def miniature(kind: Any, config: Any) -> Any:
    """`kind` is an Auto class. Biases and norms are random too, or they would hide faults."""
    with torch.device("meta"):
        size = kind.from_config(small_config(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind.from_config(small_config(config), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        if "post_feedforward_layernorm" in name:  # it would blow up the rounding of Gemma 3n's sparse MLP
            parameter.data *= 0.1
    for module in model.modules():
        # Gemma 4 leaves its scores unscaled. With random weights, that blows rounding up to 1% of a gradient.
        if isinstance(getattr(module, "scaling", None), float) and isinstance(
            getattr(module, "head_dim", None), int
        ):
            module.scaling = min(module.scaling, 2 * module.head_dim**-0.5)
    return model.train()
