"""Puts the built labextension into a wheel, and builds it first if need be. Without Node it is left out."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
SOURCES = ("src/*", "style/*", "package*.json", "../nbfinetune/notebook/static/*")


def _is_built() -> bool:
    built = next(HERE.glob("dist/static/remoteEntry.*.js"), None)
    changed = max(path.stat().st_mtime for pattern in SOURCES for path in HERE.glob(pattern))
    return built is not None and built.stat().st_mtime >= changed


def _build() -> str | None:
    """Returns why it could not be built."""
    if not (npm := shutil.which("npm")):
        return "npm is not installed"
    installed = HERE / "node_modules" / ".package-lock.json"
    fresh = installed.exists() and installed.stat().st_mtime >= (HERE / "package-lock.json").stat().st_mtime
    for arguments in [["ci", "--ignore-scripts", "--no-audit", "--no-fund"], ["run", "build"]][fresh:]:
        done = subprocess.run([npm, *arguments], cwd=HERE, capture_output=True, text=True)
        if done.returncode:
            return f"`npm {' '.join(arguments)}` failed:\n{(done.stdout + done.stderr)[-2000:]}"
    return None


class LabextensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not _is_built() and (trouble := _build()):
            if os.environ.get("NBFINETUNE_NEED_LABEXTENSION"):
                raise RuntimeError(f"The labextension cannot be built: {trouble}")
            self.app.display_warning(
                f"The labextension is left out (it needs Node 20.19 or newer): {trouble}"
            )
        elif self.target_name == "wheel":
            build_data["shared_data"][str(HERE / "dist")] = "share/jupyter/labextensions/nbfinetune"
