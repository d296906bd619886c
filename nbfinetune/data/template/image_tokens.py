"""Writes an image's tokens into a text as the model's processor would, and sets how large images may be."""

import math
import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbfinetune.data.formats.examples import Text
from nbfinetune.data.rows import BadRow, Notes
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.runs.files import read_json, write_json

USUAL_PIXELS = 1024 * 1024
Size = tuple[int, int]


def _limit(images: Any, most: int) -> dict[str, Any] | None:
    """The settings that keep an image processor within that many pixels. None if we know of none."""
    size = {key: value for key, value in dict(images.size or {}).items() if value}
    if hasattr(images, "merge_size") and "longest_edge" in size:  # Qwen, whose sizes are areas
        most = max(most, (images.patch_size * images.merge_size) ** 2)
        return {"size": {key: min(value, most) for key, value in size.items()}}
    if hasattr(images, "max_image_size"):  # SmolVLM, which scales every image to a number of tiles
        tile = images.max_image_size["longest_edge"]
        edge = min(max(math.isqrt(most) // tile, 1) * tile, size["longest_edge"])
        return {
            "size": {"longest_edge": edge},
            "do_image_splitting": images.do_image_splitting and edge > tile,
        }
    if hasattr(images, "max_soft_tokens"):  # Gemma 4
        fitting = most // (images.patch_size * images.pooling_kernel_size) ** 2
        allowed = [count for count in (140, 280, 560, 1120) if count <= min(fitting, images.max_soft_tokens)]
        return {"max_soft_tokens": max(allowed, default=70)}
    return {} if size.keys() == {"height", "width"} else None


def size_seen(images: Any, image: Image.Image, inputs: Any) -> Size | None:
    """To what the image processor has scaled an image, if that can be told from the model's `inputs`."""
    if "image_grid_thw" in inputs:
        _, height, width = map(int, inputs["image_grid_thw"][0])
        return width * images.patch_size, height * images.patch_size
    if "image_position_ids" in inputs:
        width, height = (np.asarray(inputs["image_position_ids"][0]).max(axis=0) + 1).tolist()
        return width * images.patch_size, height * images.patch_size
    if hasattr(images, "max_image_size"):
        tile, edge = images.max_image_size["longest_edge"], images.size["longest_edge"]
        tiles = [
            math.ceil(round(side * edge / max(image.size)) / tile) if images.do_image_splitting else 1
            for side in image.size
        ]
        return max(tiles[0], 1) * tile, max(tiles[1], 1) * tile
    size = dict(images.size or {})
    return (size["width"], size["height"]) if size.get("width") else None


class ImageTokens:
    def __init__(self, recipe: Recipe, model_dir: Path, notes: Notes) -> None:
        from nbfinetune.processor import load_processor  # data in the cache needs no Transformers

        try:
            self._processor = load_processor(model_dir)
        except (OSError, ValueError, KeyError, ImportError, TypeError, AttributeError) as error:
            cause = " ".join(str(error).split())[:300]
            if isinstance(error, ImportError) and not find_spec("torchvision"):
                cause += " It may need torchvision. Upgrade Transformers, or install torchvision."
            raise InputError(
                f"The data has images, and the image processor of {recipe.model} did not load: {cause}"
            ) from None
        self._model_dir, images = model_dir, self._processor.image_processor
        changes = _limit(images, recipe.data.max_pixels or USUAL_PIXELS)
        if changes is None and recipe.data.max_pixels:
            raise InputError(
                f"data.max_pixels: the image size of {recipe.model} cannot be set. Remove the key."
            )
        if changes == {} and recipe.data.max_pixels:
            notes.say("This model scales every image to one size, so data.max_pixels has no effect.")
        self._processor.image_processor = type(images).from_dict(images.to_dict() | (changes or {}))
        self.token = getattr(self._processor.image_token, "content", self._processor.image_token)
        """What the chat template writes for an image."""
        self._expansion = lru_cache(4096)(self._expand)
        self._checked = False

    def save(self, folder: Path) -> None:
        """Beside the tokenizer. Transformers prefers the second file, and other programs read the first."""
        settings = self._processor.image_processor.to_dict()
        self._processor.image_processor.save_pretrained(folder)
        if whole := read_json(self._model_dir / "processor_config.json"):
            write_json(
                folder / "processor_config.json",
                whole | {"image_processor": settings} if "image_processor" in whole else whole,
            )

    def expanded(self, text: Text, sizes: list[Size]) -> Text:
        """The text may be only the start of its conversation, and so have only the first images."""
        spans, written = text.spans or [], text.text
        if spans and self.token in written[spans[-1][1] :]:  # nothing that is trained comes after them
            written = written[: spans[-1][1]]
        places = [found.start() for found in re.finditer(re.escape(self.token), written)]
        if len(places) > len(sizes):
            raise BadRow(f"its text has {self.token} where there is no image. Remove it, or add the image")
        before = written
        for place, size in reversed(list(zip(places, sizes, strict=False))):
            tokens = self._expansion(size)
            written, shift = (
                written[:place] + tokens + written[place + len(self.token) :],
                len(tokens) - len(self.token),
            )
            spans = [(start + shift, end + shift) if start > place else (start, end) for start, end in spans]
        if places and not self._checked:
            self._check(before, written, sizes[: len(places)])
        return text._replace(text=written, spans=text.spans and spans, images=text.images[: len(places)])

    def _ids(self, text: str, sizes: list[Size]) -> list[int]:
        blanks = [[Image.new("RGB", size, "grey") for size in sizes]]
        try:
            return list(self._processor(images=blanks, text=[text], add_special_tokens=False)["input_ids"][0])
        except ValueError as error:
            raise BadRow(
                f"the model cannot take an image of {sizes[0][0]} x {sizes[0][1]} pixels: {error}"
            ) from None

    def _expand(self, size: Size) -> str:
        return self._processor.tokenizer.decode(
            self._ids(self.token, [size]), clean_up_tokenization_spaces=False
        )

    def _check(self, before: str, after: str, sizes: list[Size]) -> None:
        self._checked = True
        if self._processor.tokenizer(after, add_special_tokens=False)["input_ids"] != self._ids(
            before, sizes
        ):
            raise InputError(
                "This model's processor writes images in a way that is not supported. Choose another model."
            )
