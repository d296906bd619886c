"""A run's images. Each is stored once, as it came, and named by its content."""

import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image

from nbfinetune.data.rows import BadRow
from nbfinetune.errors import RunError
from nbfinetune.pictures import from_data_uri, open_image
from nbfinetune.runs.files import read_json

FOLDER = "images"
_MOST_BYTES = 200 * 2**20
_FETCH_SECONDS = 30


def image_token_id(model_dir: Path) -> int | None:
    """None if the model does not see."""
    config = read_json(model_dir / "config.json") or {}
    return (
        config.get("image_token_id", config.get("image_token_index")) if config.get("vision_config") else None
    )


def _content(image: Any, may_fetch: bool) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, Path):
        if not image.is_file():
            raise ValueError(
                "there is no such file. If the paths start from another folder, set `data.image_folder`"
            )
        with image.open("rb") as file:
            return file.read(_MOST_BYTES + 1)
    if not isinstance(image, str):
        raise ValueError(
            "it must be a path, bytes or a PIL image. If it is none, add its column to `data.ignore`"
        )
    if image.startswith("data:"):
        return from_data_uri(image)
    if not image.startswith(("http://", "https://")):
        raise ValueError("only http and https addresses can be downloaded. Give the file's path")
    if not may_fetch:
        raise ValueError("it is a web address. To download such images, set `data.fetch_images: true`")
    with urllib.request.urlopen(image, timeout=_FETCH_SECONDS) as response:
        return response.read(_MOST_BYTES + 1)


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


class ImageStore:
    def __init__(self, data: Path) -> None:
        """`data` is the folder of prepared data."""
        self._folder = data / FOLDER

    def add(self, image: Any, may_fetch: bool = False) -> tuple[str, tuple[int, int]]:
        """Its name, and its width and height. It is decoded in full, to find damage now."""
        try:
            if len(content := _content(image, may_fetch)) > _MOST_BYTES:
                raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB. Scale it down")
            size = open_image(content).size
        except (OSError, ValueError, HTTPException) as error:
            is_named = isinstance(image, Path) or (isinstance(image, str) and not image.startswith("data:"))
            name = str(image).partition("?")[0][:200] if is_named else "in it"
            raise BadRow(
                f"the image {name} cannot be used: {getattr(error, 'strerror', None) or error}"
            ) from None
        self._folder.mkdir(exist_ok=True)
        if not (path := self._folder / digest_of(content)).exists():
            path.write_bytes(content)
        return path.name, size

    def open(self, name: str) -> Image.Image:
        path = self._folder / name
        if not path.is_file() or digest_of(content := path.read_bytes()) != name:
            raise RunError(f"The image {path} has been changed or removed. Restore it, or start a new run.")
        return open_image(content)
