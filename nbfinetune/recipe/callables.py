"""The user's reward functions, tools and environment: how a recipe names them, and how a run stores them.

Each is frozen into a pickle, of the object itself or of a dict that says where to find it.
"""

import importlib
import re
import shutil
import sys
from pathlib import Path
from tokenize import open as open_source
from types import ModuleType
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe.data import FROZEN_PREFIX
from nbfinetune.recipe.pickles import pack, unpack
from nbfinetune.recipe.source_lines import restore_lines

_FROZEN = re.compile(rf".*/{FROZEN_PREFIX}\d+\.(\w+)\.pkl", re.DOTALL)
_REFERENCE = re.compile(r"(.+\.py|[\w.]+):(\w+)")


def checked(value: Any) -> Any:
    if callable(value) or (
        isinstance(value, str) and (_FROZEN.fullmatch(value) or _REFERENCE.fullmatch(value))
    ):
        return value
    hint = f" Did you mean ${value}?" if isinstance(value, str) and value.isidentifier() else ""
    raise ValueError(
        f"must name a function: $name in a cell, or file.py:name or module:name in a file.{hint}"
    )


def name_of(value: Any) -> str:
    if isinstance(value, str):
        return found[1] if (found := _FROZEN.fullmatch(value)) else value.rpartition(":")[2]
    name = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    return re.sub(r"\W", "", name)[:80] or "function"


def write(value: Any, stem: Path, key: str) -> str:
    """Returns the file's path, which has the function's name in it."""
    path = stem.with_suffix(f".{name_of(value)}.pkl")
    if isinstance(value, str) and _FROZEN.fullmatch(value):
        return str(shutil.copyfile(value, path))  # another run's, which may be removed
    stored = _reference(value, key) if isinstance(value, str) else value
    try:
        path.write_bytes(pack(stored, getattr(getattr(stored, "func", stored), "__module__", None)).data)
    except Exception as error:
        raise InputError(
            f"{key}: {name_of(value)} cannot be sent to the run: {error}. "
            "Open files, connections and locks inside the function, not outside it."
        ) from None
    return str(path)


def _reference(text: str, key: str) -> dict[str, str]:
    place, _, name = text.rpartition(":")
    if not place.endswith(".py"):
        return {"module": place, "name": name}
    file = Path(place).expanduser().absolute()
    try:
        with open_source(file) as source:
            return {"file": str(file), "source": source.read(), "name": name}
    except (OSError, SyntaxError, UnicodeError) as error:
        raise InputError(f"{key}: cannot read {file}: {getattr(error, 'strerror', error)}.") from None


def load(path: str) -> Any:
    """Runs the user's code."""
    try:
        stored = unpack(Path(path).read_bytes())
        if type(stored) is not dict:
            return stored
        module = importlib.import_module(stored["module"]) if "module" in stored else _module_of(stored)
        return getattr(module, stored["name"])
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name_of(path)} could not be loaded in the run ({type(error).__name__}: {error}). "
            "Check its name, and that the packages it imports are installed."
        ) from None


def _module_of(stored: dict[str, str]) -> ModuleType:
    """The file as it was at launch. Its functions share one module, as they would if it were imported."""
    file, source = stored["file"], stored["source"]
    if (name := f"{Path(file).stem}_{abs(hash((file, source)))}") not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        module.__file__ = file
        sys.path.append(str(Path(file).parent))
        restore_lines(file, source.splitlines(keepends=True))
        exec(compile(source, file, "exec"), vars(module))
    return sys.modules[name]
