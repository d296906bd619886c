"""The reference workload with one image in each row, on a model of Qwen3.5's shape with random weights.

    python benchmarks/image_workload.py SHAPE FOLDER

Each row has a JPEG of its own, of 640 x 480 pixels, which is 300 tokens. Its text is half as long as in
workload.py.
"""

import json
import sys
from pathlib import Path
from typing import Any

import workload

SIZE, IMAGE_TOKENS = (640, 480), 300
_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 1024}
SHAPES = {
    "qwen3.5-4b-images": ({}, _TOWER),
    "tiny-images": (_TINY, _TOWER | {"depth": 1, "hidden_size": 64, "intermediate_size": 64}),
}
_MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% if m.content is string %}{{ m.content }} {% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }} {% else %}"
    "<|vision_start|><|image_pad|><|vision_end|> {% endif %}{% endfor %}{% endif %}</s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def _text_config(shape: str) -> dict[str, Any]:
    return workload.SHAPES["qwen3.5-4b"] | SHAPES[shape][0] | workload.SPECIAL_IDS


def write_examples(path: Path, shape: str) -> None:
    import numpy as np
    from PIL import Image

    draw, words, rows = np.random.default_rng(0), _text_config(shape)["vocab_size"] - len(_MARKS), []
    for number, row in enumerate(workload.examples()):
        picture = Image.fromarray(draw.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(SIZE)
        picture.save(file := path.with_name(f"{path.stem}-{number}.jpg"))
        length = len(row["input_ids"]) // 2
        question, answer = (workload.text(draw, n, words) for n in (length // 4, length - length // 4))
        messages = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        rows.append({"images": [str(file)], "messages": messages})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def tokens_in(row: dict[str, Any]) -> int:
    """Each turn, and the image, gets two more from the template."""
    return IMAGE_TOKENS + 6 + sum(len(turn["content"][-1]["text"].split()) for turn in row["messages"])


def write_model(shape: str, folder: Path) -> None:
    import transformers

    text = _text_config(shape)
    tokenizer = workload.tokenizer_of(text["vocab_size"] - len(_MARKS), extra_special_tokens=_MARKS)
    config = transformers.Qwen3_5Config(
        text_config=text,
        vision_config=SHAPES[shape][1] | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _MARKS.items()},
    )
    workload.at_random(transformers.AutoModelForImageTextToText, config).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(patch_size=16)
    transformers.Qwen3VLProcessor(
        images, tokenizer, transformers.Qwen3VLVideoProcessor(), _TEMPLATE
    ).save_pretrained(folder)


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]))
