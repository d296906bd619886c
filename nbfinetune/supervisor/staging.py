"""Copies the model and the Python environment to a node's own disk, and removes just those copies."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbfinetune.errors import InputError, RunError
from nbfinetune.runs.files import hold_lock, is_locked

_PREFIX, _LOCK = "nbfinetune-stage-", "nbfinetune-stage.lock"


class Stage:
    """`between_files` is called throughout a copy, and may raise to end it."""

    def __init__(self, between_files: Callable[[], None]) -> None:
        self._between_files = between_files
        _remove_abandoned(Path(tempfile.gettempdir()))
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        # Locked before it has its name, or another run could take this folder for abandoned.
        self._lock = hold_lock(self.path / "new")
        (self.path / "new").rename(self.path / _LOCK)

    def model(self, source: Path) -> Path:
        """Follows links, of which the hub's cache consists. Subfolders hold nothing that is loaded."""
        target = self.path / "model"
        target.mkdir()
        for path in filter(Path.is_file, source.iterdir()):
            self._copy(str(path), str(target / path.name))
        return target

    def environment(self) -> Path:
        """The copy's Python, which finds its packages beside itself."""
        prefix, python = Path(sys.prefix), Path(sys.executable)
        if not ((prefix / "pyvenv.cfg").is_file() or (prefix / "conda-meta").is_dir()):
            raise InputError(
                f"compute.stage: {prefix} is neither a venv nor a conda environment. Remove `environment`."
            )
        target = self.path / "environment"
        shutil.copytree(prefix, target, symlinks=True, copy_function=self._copy)
        return target / "bin" / python.name

    def _copy(self, source: str, target: str) -> None:
        self._between_files()
        try:
            shutil.copy2(source, target)  # with its time, so that compiled Python stays valid
        except OSError as error:
            raise RunError(
                f"compute.stage: cannot copy {source} to {self.path.parent}: {error.strerror}. "
                "Point TMPDIR, in compute.env or compute.setup, at a local disk with room."
            ) from None

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _remove_abandoned(root: Path) -> None:
    """What this user's killed jobs left: folders with our lock file in them, which nobody holds."""
    for lock in root.glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid() and not is_locked(lock):
                shutil.rmtree(lock.parent)
