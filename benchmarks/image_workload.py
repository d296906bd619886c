"""The reference workload with one image in each row, on a model of Qwen3.5's shape with random weights.

    python benchmarks/image_workload.py SHAPE FOLDER

Each row has a JPEG of its own, of 640 x 480 pixels, which is 300 tokens. Its text is half as long as in
workload.py. Writing the model needs torchvision.
"""

import string
import sys
from pathlib import Path
from typing import Any

import workload

SIZE, IMAGE_TOKENS = (640, 480), 300
_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 1024}
_TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 4}
SHAPES = {
    "qwen3.5-4b-images": ({}, _TOWER),
    "tiny-images": (_TINY, _TOWER | {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}),
}
_MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_examples(path: Path) -> None:
    import numpy as np
    from PIL import Image

    draw, letters, rows = np.random.default_rng(0), list(string.ascii_lowercase), []
    for number, row in enumerate(workload.examples()):
        picture = Image.fromarray(draw.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(SIZE)
        picture.save(file := path.with_name(f"{path.stem}-{number}.jpg"))
        length = len(row["input_ids"]) // 2
        question, answer = ("".join(draw.choice(letters, n)) for n in (length // 4, length - length // 4))
        messages = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        rows.append({"images": [str(file)], "messages": messages})
    workload.write_rows(path, rows)


def tokens_in(row: dict[str, Any]) -> int:
    """A letter is a token. Each turn, and the image, gets two more from the template."""
    return IMAGE_TOKENS + 6 + sum(len(turn["content"][-1]["text"]) for turn in row["messages"])


def write_model(shape: str, folder: Path) -> None:
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    text = workload.SHAPES["qwen3.5-4b"] | SHAPES[shape][0] | workload.SPECIAL_IDS
    # Transformers gives this family its own kind of tokenizer, whatever the files say.
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    pieces = [*special.values(), *sorted(ByteLevel.alphabet())]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.Qwen3_5Tokenizer(vocab, [], **special, extra_special_tokens=_MARKS)
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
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
