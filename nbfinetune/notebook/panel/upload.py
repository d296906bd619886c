"""A button that uploads a file to the kernel's folder, in pieces: one message may not pass 10 MiB."""

import itertools
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import anywidget

from nbfinetune.notebook.assets import one_module
from nbfinetune.notebook.controls import shared_style
from nbfinetune.runs.files import whole_folder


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
                name, draft = Path(message["name"]), Path(self._draft.name)
                is_zip = name.suffix.lower() == ".zip"
                self._on_saved(
                    _unzipped(draft, _unused(name.stem)) if is_zip else draft.rename(_unused(name.name))
                )
            self.send({})
        except (zipfile.BadZipFile, RuntimeError) as error:
            self.send({"problem": f"It cannot be unpacked: {error}."})
        except OSError as error:
            if self._draft:
                Path(self._draft.name).unlink(missing_ok=True)
            self.send({"problem": f"It cannot be saved in {Path.cwd()}: {error.strerror}."})


def _unzipped(archive: Path, folder: Path) -> Path:
    """Returns the folder with its data: the one inside, if the archive holds just that."""
    try:
        with zipfile.ZipFile(archive) as packed:
            if sum(member.file_size for member in packed.infolist()) > shutil.disk_usage(".").free:
                raise RuntimeError("the disk has no room for its files")
            with whole_folder(folder.absolute()) as draft:
                packed.extractall(
                    draft, [name for name in packed.namelist() if not name.startswith("__MACOSX")]
                )
    finally:
        archive.unlink()
    inside = list(folder.iterdir())
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder


def _unused(name: str) -> Path:
    """No file of the user's is overwritten."""
    stem, dot, suffixes = (name.lstrip(".") or "upload").partition(".")
    names = (Path(f"{stem}{f'-{n}' * (n > 1)}{dot}{suffixes}") for n in itertools.count(1))
    return next(path for path in names if not (path.exists() or path.is_symlink()))
