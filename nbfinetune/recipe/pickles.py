"""Pickles of a notebook's functions and values, with their own source lines.

Where a secret that we can recognise was, the pickle names the environment variable that has it.
"""

import hashlib
import io
import os
import pickle
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle

from nbfinetune.errors import InputError
from nbfinetune.recipe.source_lines import lines_of, restore_lines
from nbfinetune.secrets import secrets_in_environment, secrets_in_text
from nbfinetune.shell import current_shell

_CAPTURED = "NBFINETUNE_CAPTURED_"
_CELL_NAMES: dict[str, str] = {}
"""`In[3]`, by the temporary file's name, for each cell whose code has been sent to this process."""


def is_installed(path: str) -> bool:
    roots = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    return path.startswith(tuple(roots)) or "-packages" + os.sep in path + os.sep


def _code_from(filename: str, make: Any, fields: tuple[Any, ...]) -> CodeType:
    """cloudpickle leaves out the file's name, by which a traceback finds its lines. Stored runs name this."""
    return make(*fields).replace(co_filename=filename)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, with_source: bool) -> None:
        super().__init__(file)
        self._with_source = with_source
        self.known = secrets_in_environment()
        self.used: set[str] = set()
        self.files: dict[str, list[CodeType]] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ or value is os.environb:  # the rank's own, and not a copy of all of ours
            return getattr, (os, "environ" if value is os.environ else "environb")
        if type(value) is not CodeType or not self._with_source:
            return super().reducer_override(value)
        self.files.setdefault(value.co_filename, []).append(value)
        return _code_from, (value.co_filename, *self.dispatch_table[CodeType](value))

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (str, bytes):
            return None
        text = value if isinstance(value, str) else value.decode("latin-1") if len(value) < 4096 else ""
        for secret in secrets_in_text(text):
            if secret not in self.known:  # typed into the notebook. The run inherits our environment.
                name = f"{_CAPTURED}{hashlib.sha256(secret.encode()).hexdigest()[:4].upper()}"
                while f"{name}_SECRET" in os.environ:
                    name += "_"
                os.environ[f"{name}_SECRET"] = secret
                self.known[secret] = (f"{name}_SECRET", "value")
        found = sorted((secret for secret in self.known if secret in text), key=len, reverse=True)
        if not found:
            return None
        parts = re.split(f"({'|'.join(map(re.escape, found))})", text)
        self.used |= {self.known[secret][0] for secret in parts[1::2]}
        return type(value), [self.known[part] if index % 2 else part for index, part in enumerate(parts)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, missing: str | None) -> None:
        super().__init__(io.BytesIO(data))
        self._known = {place: secret for secret, place in secrets_in_environment().items()}
        self._missing = missing

    def persistent_load(self, stored: Any) -> Any:
        kind, parts = stored
        text = "".join(part if isinstance(part, str) else self._secret(part) for part in parts)
        return text if kind is str else text.encode("latin-1")

    def _secret(self, place: tuple[str, str]) -> str:
        name, part = place
        if secret := self._known.get(place) or (part == "value" and os.environ.get(name)) or self._missing:
            return secret
        if name.startswith(_CAPTURED):
            raise InputError(
                "The code holds a token or password, which is never stored, and so is not known here. "
                "Have the code read it from os.environ, export it where the run starts, and start again."
            )
        raise InputError(
            f"The code holds the secret in {name}, which is never stored. Export {name} where the run "
            "starts; on another host, `source` a private file in compute.setup."
        )


@dataclass(frozen=True)
class Packed:
    data: bytes
    secrets: list[str]
    """The variables that unpacking needs."""


@contextmanager
def _by_value(module_name: str | None) -> Iterator[None]:
    """A module beside the notebook may be edited, or out of reach, by the time that the run needs it."""
    module = sys.modules.get(module_name or "")
    file = getattr(module, "__file__", None)
    if not file or is_installed(file) or module_name in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def pack(value: Any, own_module: str | None = None, with_source: bool = True) -> Packed:
    """Raises whatever pickling raises. `own_module` travels whole, unless it is installed.

    Without the source, the same function gives the same bytes from any kernel.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, with_source)
    with _by_value(own_module):
        pickler.dump(value)
    pickler.dump({name: (_label(name), lines_of(name, codes)) for name, codes in pickler.files.items()})
    data = file.getvalue()
    for secret, (name, _) in pickler.known.items():
        if secret.encode() in data:
            raise ValueError(f"an array or table in it holds the secret in {name}, which is never stored")
    return Packed(data, sorted(pickler.used))


def _label(filename: str) -> str | None:
    """`In[3]`, for a notebook's cell."""
    shell = current_shell()
    named = shell and shell.compile.format_code_name(filename)
    return named[1] if named else None


def unpack(data: bytes, missing: str | None = None) -> Any:
    """Runs code from the pickle. `missing` stands for a secret that this process lacks."""
    unpickler = _Unpickler(data, missing)
    value = unpickler.load()
    for name, (label, lines) in unpickler.load().items():
        restore_lines(name, lines)
        _CELL_NAMES.update({name: label} if label else {})
    return value


def with_cell_names(stack: str) -> str:
    """A traceback that names the notebook's cells, and begins at the first of them."""
    for name, label in _CELL_NAMES.items():
        stack = stack.replace(f'File "{name}"', f"Cell {label}")
    return re.sub(r"(?m)(?<=:\n)(?:  File .*\n(?:    .*\n)*)+(?=  Cell )", "", stack)
