"""Tiny models with the architecture and the files of today's published ones."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny

TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_QWEN35 = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mtp_num_hidden_layers": 1},
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_GEMMA4 = TEXT | _SLIDING | {"global_head_dim": 64, "vocab_size_per_layer_input": tiny.VOCABULARY}
_GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
_LFM2_MLP = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 48}

FAMILIES = {
    "qwen3_5": ("qwen3_5", {"text_config": _QWEN35, "vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {
            "text_config": _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 48},
            "vision_config": _QWEN_TOWER,
        },
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 4, 4]}},
            "vision_config": _QWEN_TOWER | {"depth": 2, "deepstack_visual_indexes": [0]},
        },
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": TEXT | _SLIDING,
            "vision_config": TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": (
        "gemma4",
        {
            "text_config": _GEMMA4
            | {"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2}
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8},
            "vision_config": _GEMMA4_TOWER,
        },
    ),
    "gemma4_moe": (
        "gemma4",
        {
            "text_config": _GEMMA4
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
            "vision_config": _GEMMA4_TOWER,
        },
    ),
    "qwen3_moe": ("qwen3_moe", TEXT | _EXPERTS | {"mlp_only_layers": [0], "router_aux_loss_coef": 0.5}),
    "gpt_oss": (
        "gpt_oss",
        TEXT | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.9},
    ),
    "lfm2": ("lfm2", TEXT | {"layer_types": ["conv", "full_attention"], "head_dim": 16} | _LFM2_MLP),
    "nemotron_h": (
        "nemotron_h",
        {key: value for key, value in TEXT.items() if key != "num_hidden_layers"}
        | {"hybrid_override_pattern": "ME*-", "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1}
        | {"ssm_state_size": 8, "chunk_size": 16, "n_routed_experts": 4, "moe_intermediate_size": 32}
        | {"moe_shared_expert_intermediate_size": 48},
    ),
    "mixtral": ("mixtral", TEXT | {"num_local_experts": 4}),
}
SIDE_FILES = {"tokenizer.model": "pieces", "LICENSE": "Be kind."}


def build(family, **changes):
    kind, keys = json.loads(json.dumps(FAMILIES[family]))
    keys.get("text_config", keys).update(changes)
    config = transformers.AutoConfig.for_model(kind, **keys)
    auto = "AutoModelForImageTextToText" if "vision_config" in keys else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config)
    # Gemma 4 does not scale its scores. Norms of 1 would saturate them, and so magnify any rounding.
    for name, weight in model.named_parameters():
        if kind == "gemma4" and name.endswith("k_norm.weight"):
            weight.data /= len(weight) ** 0.5
    return model


def save(family, folder):
    """With what Transformers itself would not write, but the makers do."""
    tiny.save_model(folder)
    model = build(family)
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")  # its experts come stacked
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    if family.startswith("qwen3_5"):
        weights |= {"mtp.fc.weight": torch.randn(64, 128), "mtp.norm.weight": torch.ones(64)}
    if family == "gemma3":
        old = "vision_tower.vision_model."
        weights = {re.sub(r"^vision_tower\.(?!vision_model)", old, k): v for k, v in weights.items()}
    if family == "gpt_oss":
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            groups = experts, outputs, inputs // 32
            weights[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)
        config["quantization_config"] = {"quant_method": "mxfp4"}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    for name, text in SIDE_FILES.items():
        (folder / name).write_text(text)
    if "vision_config" in config:
        (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return folder


def load(folder):
    """With the class that the folder names."""
    config = json.loads((folder / "config.json").read_text())
    options = {"dtype": torch.float32, "output_loading_info": True}
    if "quantization_config" in config:
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, found = getattr(transformers, config["architectures"][0]).from_pretrained(folder, **options)
    assert not found["missing_keys"]
    return model.float()
