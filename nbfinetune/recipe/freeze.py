"""Makes a recipe independent of the notebook that wrote it: values become files, and paths absolute."""

import base64
import dataclasses
import glob
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe import callables
from nbfinetune.recipe.data import FROZEN_PREFIX, Source
from nbfinetune.recipe.images import checked_image, image_bytes
from nbfinetune.recipe.pickles import pack
from nbfinetune.recipe.schema import Recipe
from nbfinetune.shell import current_shell

TEMPLATE_NAMES = ("chatml", "plain", "llama3", "alpaca")
VARIABLE_SUFFIX = ".variable"  # of the file beside a frozen value that has the name of its variable
IMAGES_SUFFIX = ".images"  # of the folder beside it that has its images
OPAQUE = "python object"  # the key of what stands for a value that JSON cannot hold
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|feather|xls[xm]?|txt|md|gz|zip)", re.I)


def freeze(recipe: Recipe, inputs: Path) -> Recipe:
    """The same recipe in plain values. What it took from the notebook is written under `inputs`."""
    numbers = itertools.count(1)

    def new_file() -> Path:
        inputs.mkdir(parents=True, exist_ok=True)
        return inputs.absolute() / f"{FROZEN_PREFIX}{next(numbers)}"

    data = _freeze_source(recipe.data, new_file)
    if isinstance(recipe.data.eval, Source):
        data = data.model_copy(update={"eval": _freeze_source(recipe.data.eval, new_file)})
    changes: dict[str, Any] = {"data": data}
    for key in ("reward", "tools"):
        if functions := getattr(recipe, key):
            changes[key] = [callables.write(function, new_file(), key) for function in functions]
    if factory := recipe.environment_factory:
        changes["environment_factory"] = callables.write(factory, new_file(), "environment_factory")
    if recipe.samples and recipe.samples.images:
        images = [image and _write_image(image, new_file()) for image in recipe.samples.images]
        changes["samples"] = recipe.samples.model_copy(update={"images": images})
    if recipe.chat_template is not None and recipe.chat_template not in TEMPLATE_NAMES:
        changes["chat_template"] = _template_file(recipe.chat_template)
    return recipe.model_copy(update=changes)


def _write_image(image: Any, path: Path) -> str:
    path.write_bytes(checked_image(image, "samples.images"))
    return str(path)


def _template_file(name: str) -> str:
    path = Path(name).expanduser()
    if "{%" in name or "{{" in name or not _exists(path) or not path.is_file():
        raise InputError(
            f"chat_template: there is no file {name[:80]!r}. "
            f"Give the path of a .jinja file, or one of the names {', '.join(TEMPLATE_NAMES)}."
        )
    return str(path.absolute())


def _freeze_source(section: Source, new_file: Callable[[], Path]) -> Source:
    changes: dict[str, Any] = {}
    if section.mixes:
        changes["source"] = [_freeze_source(part, new_file) for part in section.source]
    elif isinstance(section.source, str):
        changes["source"] = _locate(section.source)
    elif section.source is not None:
        changes["source"] = str(_write_value(section, path := new_file()))
        if variable := _variable_of(section.source):
            path.with_suffix(VARIABLE_SUFFIX).write_text(variable, encoding="utf-8")
    if section.image_folder:
        if not (folder := Path(section.image_folder).expanduser().absolute()).is_dir():
            raise InputError(f"data.image_folder: there is no folder {folder}.")
        changes["image_folder"] = str(folder)
    if callable(section.formatting_func):
        changes["formatting_func"] = str(_write_function(section.formatting_func, new_file()))
    return section.model_copy(update=changes)


def _variable_of(value: Any) -> str | None:
    variables = list(shell.user_ns.items()) if (shell := current_shell()) else []
    return next((name for name, held in variables if held is value and name[0] != "_"), None)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def _locate(source: str) -> str:
    """An absolute path or glob, or else a hub id."""
    if "://" in source:
        raise InputError("data: a URL cannot be read. Download the file and name it, or give a hub id.")
    path = Path(source).expanduser() if source.startswith("~/") else Path(source)
    if _exists(path):
        return str(path.absolute())
    if glob.has_magic(source):
        pattern = str(Path(glob.escape(str(Path.cwd()))) / path)
        if next(glob.iglob(pattern, recursive=True), None):  # noqa: PTH207
            return pattern
        raise InputError(f"data: no file matches {source[:200]} (looking from {Path.cwd()}).")
    if _HUB_ID.fullmatch(source) and not _FILE_NAME.fullmatch(source):
        return source
    hint = "Check the path; a hub id is written owner/name."
    if " " in source and not _FILE_NAME.fullmatch(source):
        hint = 'A list of strings is a list of files; give texts as [{"text": ...}, ...].'
    raise InputError(f"data: there is no file or folder {source[:200]!r} (looking from {Path.cwd()}). {hint}")


def _write_value(section: Source, path: Path) -> Path:
    value = section.source
    splits = value.values() if isinstance(value, Mapping) else [value]
    if hasattr(value, "save_to_disk") and all(split.format["type"] != "custom" for split in splits):
        if not all(len(split) for split in splits):
            raise InputError("data: the Dataset has no rows.")
        value.save_to_disk(str(path))
        return path
    if isinstance(value, Mapping) and hasattr(value, "with_format"):
        path.mkdir()
        for name, split in value.items():
            _write_rows(itertools.islice(split, section.limit), path / f"{name}.jsonl")
        return path
    # A limit is the only end that a streamed dataset may have.
    rows = itertools.islice(_rows_of(value), None if section.split else section.limit)
    return _write_rows(rows, path.with_suffix(".jsonl"))


def _rows_of(value: Any) -> Iterator[Any]:
    if hasattr(value, "itertuples"):  # pandas
        names = [str(name) for name in value.columns]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"data: the DataFrame has two columns named {twice[0]!r}. Rename one.")
        cells = value.astype(object).where(value.notna(), None)
        return (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False, name=None))
    if hasattr(value, "iter_rows"):  # polars
        return value.iter_rows(named=True)
    if hasattr(value, "to_pylist"):  # pyarrow
        return iter(value.to_pylist())
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return iter(value)
    raise InputError(
        f"data: cannot read rows from a {type(value).__name__}. "
        "Give a DataFrame, a Dataset or a list of dicts."
    )


def plain_value(value: Any) -> Any:
    """For `json.dumps`. An unknown object may sit in a column that is never used, so it is no error yet."""
    if (content := image_bytes(value)) is not None:
        return f"data:image/png;base64,{base64.b64encode(content).decode()}"
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__.partition(".")[0] in ("decimal", "uuid", "pathlib"):
        return str(value)
    return {OPAQUE: type(value).__name__}


def _write_rows(rows: Iterable[Any], path: Path) -> Path:
    # JSON, not Arrow: a table has one type per key, and would change a tool argument whose type varies.
    images, numbers = path.with_suffix(IMAGES_SUFFIX), itertools.count(1)

    def plain_or_file(value: Any) -> Any:
        if (content := image_bytes(value)) is None:
            return plain_value(value)
        images.mkdir(exist_ok=True)
        (file := images / f"{next(numbers)}.png").write_bytes(content)
        return str(file.relative_to(path.parent))

    encode = json.JSONEncoder(default=plain_or_file).encode
    with path.open("w", encoding="ascii") as file:
        for number, row in enumerate(rows, 1):
            try:
                file.write(encode(row) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"data: row {number} is not plain data: {error}.") from None
    return path


def _write_function(function: Any, path: Path) -> Path:
    try:
        packed = pack(function, getattr(function, "__module__", None), with_source=False)
    except Exception as error:
        raise InputError(
            f"data.formatting_func cannot be sent to the run: {error}. "
            "Open files, connections and locks inside the function, not outside it."
        ) from None
    path.with_suffix(".pkl").write_bytes(packed.data)
    return path.with_suffix(".pkl")
