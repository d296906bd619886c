"""The command that hands out the notebooks, and opens them."""

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

import nbfinetune
from nbfinetune.errors import InputError

_FIRST = "quickstart.ipynb"


def _notebooks() -> Path:
    """A checkout's own, or those that the wheel has put under `share`."""
    if ((checkout := Path(nbfinetune.__file__).parents[1] / "notebooks") / _FIRST).is_file():
        return checkout
    for file in metadata.files("nbfinetune") or []:
        if file.parts[-2:] == ("notebooks", _FIRST) and Path(file.locate()).is_file():
            return Path(file.locate()).parent
    raise InputError("This installation has lost its notebooks. Install nbfinetune again.")


def _copy(target: Path) -> None:
    source = _notebooks()
    for path in sorted(source.rglob("*.ipynb")):
        own = target / path.relative_to(source)
        if ".ipynb_checkpoints" not in path.parts and not own.exists():
            own.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, own)


def lab(
    folder: Annotated[Path, typer.Option(help="Where to put them.")] = Path("nbfinetune-notebooks"),
    copy_only: Annotated[bool, typer.Option("--copy-only", help="Do not start JupyterLab.")] = False,
    options: Annotated[list[str] | None, typer.Argument(help="After `--`: JupyterLab's own.")] = None,
) -> None:
    """Copy the quickstart, the workshop and the recipes, and open them. Your edited copies are kept."""
    folder = folder.expanduser().absolute()
    try:
        _copy(folder)
    except OSError as error:
        raise InputError(
            f"Cannot copy the notebooks to {folder}: {error.strerror}. Choose a --folder."
        ) from None
    print(f"The notebooks are in {folder}", flush=True)
    if copy_only:
        return
    os.chdir(folder)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{_FIRST}"]
    os.execv(sys.executable, [*command, *["--allow-root"] * (os.getuid() == 0), *(options or [])])
