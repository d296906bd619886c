"""Where ranks keep what they compile: on the node's own disk, since nodes that share a cache on NFS crash."""

import os
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from nbfinetune.recipe.function import PYTHON


def cache_variables() -> dict[str, str]:
    caches = Path(tempfile.gettempdir()) / f"nbfinetune-{os.getuid()}"
    caches.mkdir(mode=0o700, exist_ok=True)
    if caches.lstat().st_uid != os.getuid():  # never load kernels from a folder that another user made
        return {}
    _remove_stale_locks(caches / "extensions")
    # With its own folder, torch does not keep apart what different Pythons and builds have compiled.
    build = f"py{PYTHON}-{version('torch')}"
    return {
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCH_EXTENSIONS_DIR": str(caches / "extensions" / build),
    }


def _remove_stale_locks(extensions: Path) -> None:
    """A process that is killed while torch compiles leaves its `lock`, and the next waits on it for ever.

    One that is compiling has the lock open.
    """
    if not (locks := {str(path.resolve()) for path in extensions.glob("*/*/lock")}):
        return
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            locks -= {file.path for file in process.open_files()}
    for lock in locks:
        Path(lock).unlink(missing_ok=True)
