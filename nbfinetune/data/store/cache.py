"""Keeps prepared data under a key made from all that went into it: contents, never names and dates."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from importlib.metadata import version
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from nbfinetune.data.read.sources import Reader
from nbfinetune.data.store.images import image_token_id
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.runs.files import whole_folder
from nbfinetune.runs.home import private_folder

KEPT_DAYS = 30
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".ckpt")


def hash_files(paths: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
                digest.update(b"\0%d\0" % file.tell())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()


def _image_files(reader: Reader) -> str:
    digest = xxhash.xxh3_128()
    for image in (image for row in reader.rows() for image in row.images if isinstance(image, Path)):
        is_there = os.access(image, os.R_OK) and image.is_file()
        digest.update(hash_files([image]).encode() if is_there else b"none")
    return digest.hexdigest()


def _content(reader: Reader) -> str:
    if reader.source.formatting_func is None:
        return hash_files(reader.files)
    # A function can depend on anything, so only its results tell whether it has changed.
    digest = xxhash.xxh3_128()
    for row in reader.rows_with_images():
        digest.update(json.dumps([row.number, row.value], default=repr).encode())
    return digest.hexdigest()


def cache_key(
    recipe: Recipe, readers: list[list[Reader]], model_dir: Path, max_length: int, needs: object = None
) -> str:
    """`needs` is what a GRPO run's functions ask of the data."""
    model = [*model_dir.glob("*"), *model_dir.glob("additional_chat_templates/*")]
    model = sorted(path for path in model if path.is_file() and path.suffix not in _WEIGHTS)
    if recipe.chat_template and Path(recipe.chat_template).is_absolute():
        model.append(Path(recipe.chat_template))
    model_hash = hash_files(model)
    templates = [path for path in model if path.suffix == ".jinja" or "config" in path.name] + model[-1:]
    dated = any(b"strftime_now" in path.read_bytes() for path in templates)
    code = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".jinja"))
    data, sees = recipe.data, image_token_id(model_dir) is not None
    facts = [
        [[(reader.identity(), _content(reader)) for reader in group] for group in readers],
        [data.max_pixels, sees and [_image_files(reader) for group in readers for reader in group]],
        [data.on_bad_rows, data.split_turns, data.label_names, recipe.task, recipe.trust_remote_code],
        [max_length, recipe.train.max_length is None, needs, bool(recipe.environment_factory)],
        [data.eval, recipe.train.seed] if isinstance(data.eval, int | float | str) else None,
        [data.exclude, recipe.special_tokens.model_dump()],
        [model_hash, recipe.chat_template, recipe.chat_template_kwargs, dated and date.today().isoformat()],
        [hash_files(code), version("transformers"), version("tokenizers")],
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


@contextmanager
def entry(key: str, build: Callable[[Path], None]) -> Iterator[tuple[Path, bool]]:
    """The folder for a key, built if need be, and whether it was there. Nobody else touches it meanwhile."""
    root = private_folder("cache") / "data"
    root.mkdir(exist_ok=True)
    with FileLock(root / f"{key}.lock"):
        found = (root / key).is_dir()
        if not found:
            _prune(root, key)
            with whole_folder(root / key) as folder:
                build(folder)
        os.utime(root / key)
        yield root / key, found


def _prune(root: Path, own_key: str) -> None:
    """Removes what is long unused, and what killed processes left. Runs keep their own links to the files."""
    for folder in root.iterdir():
        key = folder.name.lstrip(".").partition(".")[0]
        try:
            old = time.time() - folder.stat().st_mtime > KEPT_DAYS * 86400
            if not (folder.is_dir() and (old or folder.suffix == ".partial")):
                continue
            if key == own_key:
                shutil.rmtree(folder, ignore_errors=True)
                continue
            with FileLock(root / f"{key}.lock", timeout=0):
                shutil.rmtree(folder, ignore_errors=True)
        except (Timeout, FileNotFoundError):
            continue
