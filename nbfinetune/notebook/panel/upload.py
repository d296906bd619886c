"""A button that uploads a file to the kernel's folder, in pieces: one message may not pass 10 MiB."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import anywidget

from nbfinetune.notebook.assets import one_module
from nbfinetune.notebook.controls import shared_style


class Upload(anywidget.AnyWidget):
    _esm = one_module("upload.js")

    def __init__(self, on_saved: Callable[[Path], None]) -> None:
        super().__init__(**shared_style(Upload))
        self._on_saved = on_saved
        self._draft: IO[bytes] | None = None
        self.on_msg(self._receive)

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[Any]) -> None:
        try:
            if not message["offset"] or self._draft is None:
                self._draft = tempfile.NamedTemporaryFile(dir=".", prefix=".upload-", delete=False)  # noqa: SIM115
            self._draft.write(buffers[0] if buffers else b"")
            if self._draft.tell() >= message["size"]:
                self._draft.close()
                self._on_saved(Path(self._draft.name).rename(_unused(Path(message["name"]).name)))
            self.send({})
        except OSError as error:
            if self._draft:
                Path(self._draft.name).unlink(missing_ok=True)
            self.send({"problem": f"It cannot be saved in {Path.cwd()}: {error.strerror}."})


def _unused(name: str) -> Path:
    """No file of the user's is overwritten."""
    stem, dot, suffixes = (name.lstrip(".") or "upload").partition(".")
    names = (Path(f"{stem}{f'-{n}' * (n > 1)}{dot}{suffixes}") for n in itertools.count(1))
    return next(path for path in names if not (path.exists() or path.is_symlink()))
