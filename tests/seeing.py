"""Tiny models that see, each with its family's own processor and chat template."""

import json
import re
from importlib.resources import files

import numpy as np
import torch
import transformers
from PIL import Image

from tests import families
from tests.data.conftest import save_tokenizer

_VOCABULARY = 352
_LLAMA = families.TEXT | {"model_type": "llama"}
_TOWER = families.TOWER | {"image_size": 32, "patch_size": 8}
_QWEN = {
    "template": "qwen3_5_nothink",
    "tokens": {"eos_token": "<|im_end|>", "image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "images": (
        "Qwen2VLImageProcessor",
        {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 32**2, "longest_edge": 4096**2}},
    ),
}
FAMILIES = {
    "idefics3": {
        "config": ("idefics3", {"text_config": _LLAMA, "vision_config": _TOWER, "scale_factor": 2}),
        "template": "smolvlm",
        "tokens": {"eos_token": "<end_of_utterance>", "image_token": "<image>"},
        "markers": ["<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
        "images": (
            "Idefics3ImageProcessor",
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ),
        "processor": {"image_seq_len": 4},
    },
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN | {"template": "qwen3_vl"},
    "gemma3": {
        "template": "gemma3",
        "tokens": {"eos_token": "<end_of_turn>", "image_token": "<image_soft_token>"}
        | {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "images": ("Gemma3ImageProcessor", {"size": {"height": 28, "width": 28}}),
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "template": "gemma4",
        "tokens": {"eos_token": "<turn|>", "image_token": "<|image|>", "video_token": "<|video|>"}
        | {"boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "markers": ["<|turn>"],
        "images": (
            "Gemma4ImageProcessor",
            {"max_soft_tokens": 70, "patch_size": 4, "pooling_kernel_size": 2},
        ),
        "tower": {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 128},
        "text": {"use_bidirectional_attention": "vision"},
    },
    "llava": {
        "config": (
            "llava",
            {"text_config": _LLAMA, "vision_config": _TOWER | {"model_type": "clip_vision_model"}}
            | {"vision_feature_layer": -1},
        ),
        "template": "smolvlm",
        "tokens": {"eos_token": "<end_of_utterance>", "image_token": "<image>"},
        "images": ("CLIPImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        "processor": {"patch_size": 8, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
    },
}
FAMILIES["gemma4_moe"] = FAMILIES["gemma4"]


def template_of(family):
    return (files("trl") / f"chat_templates/{FAMILIES[family]['template']}.jinja").read_text()


def save_all_but_weights(family, folder):
    own, template = FAMILIES[family], template_of(family)
    markers = {*re.findall(r"<\|\w+\|>|<\w+_of_\w+>", template), *own["tokens"].values()}
    save_tokenizer(folder, template, sorted(markers) + own.get("markers", []))
    named = {name: token for name, token in own["tokens"].items() if name != "eos_token"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, eos_token=own["tokens"]["eos_token"], pad_token="<pad>", extra_special_tokens=named
    )
    tokenizer.save_pretrained(folder)
    kind, keys = json.loads(json.dumps(own.get("config") or families.FAMILIES[family]))
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    keys["text_config"] |= {"vocab_size": _VOCABULARY, "bos_token_id": 0} | ends | own.get("text", {})
    if "vocab_size_per_layer_input" in keys["text_config"]:
        keys["text_config"]["vocab_size_per_layer_input"] = _VOCABULARY
    keys["vision_config"] |= own.get("tower", {})
    config = transformers.AutoConfig.for_model(kind, **keys)
    for name, token in named.items():
        if hasattr(config, f"{name}_id"):
            setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    config.save_pretrained(folder)
    kind, settings = own["images"]
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"image_processor_type": kind}))
    if "processor" in own:
        (folder / "processor_config.json").write_text(json.dumps(own["processor"]))
    return folder


def save(family, folder):
    config = transformers.AutoConfig.from_pretrained(save_all_but_weights(family, folder))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # it starts at zero, and the images would count for nothing
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return folder


def picture(seed, size=(64, 64)):
    """Blocks of random colours."""
    blocks = np.random.RandomState(seed).randint(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def conversation(*turns):
    """Each turn is a list of texts and PIL images, or one text."""
    parts = (turn if isinstance(turn, list) else [turn] for turn in turns)
    return [
        {
            "role": "assistant" if number % 2 else "user",
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
                for part in turn
            ],
        }
        for number, turn in enumerate(parts)
    ]


def images_in(messages):
    return [part["image"] for turn in messages for part in turn["content"] if part["type"] == "image"]


CONVERSATIONS = [
    conversation([picture(0), "What is it?"], "A flag."),
    conversation("And with no image?", "Only words, and some more of them."),
    conversation(["Compare", picture(1, (96, 32)), "with", picture(2, (40, 100))], "They differ."),
    conversation([picture(3, (70, 50)), "First?"], "One.", ["Second?", picture(4)], "Two."),
]
