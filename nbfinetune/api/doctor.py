"""Checks what a run needs of this machine, and gives a fix for each thing that is amiss."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from nbfinetune import __version__
from nbfinetune.errors import NbfinetuneError
from nbfinetune.launch.child import call
from nbfinetune.plan.hardware.compiler import triton_obstacle
from nbfinetune.plan.hardware.placement import DRIVER_FIX, driver_trouble, visible_gpus
from nbfinetune.plan.memory.usage import GIB
from nbfinetune.plan.profiles import profiles, read_profile
from nbfinetune.runs.disk import existing, free_disk, is_full
from nbfinetune.runs.home import home, make_home_private, open_to_others
from nbfinetune.secrets import redact
from nbfinetune.system import free_host_memory, usable_cores

_LITTLE_DISK = 5 * GIB  # a small model, its checkpoints and its merged copy


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "warning", "problem"]
    """A warning is about something that the user has chosen."""
    text: str
    fix: str | None = None


def _versions() -> Iterator[Finding]:
    found, wrong = {}, []
    for line in metadata.requires("nbfinetune") or []:
        needed = Requirement(line)
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        try:
            have = found[needed.name] = metadata.version(needed.name)
        except metadata.PackageNotFoundError:
            have = None
        if not (have and needed.specifier.contains(have, prereleases=True)):
            text = f"{needed.name} is {have or 'not installed'}, and nbfinetune needs {needed}."
            wrong.append(Finding("problem", text, f"pip install '{needed}'"))
    main = [f"{name} {found[name]}" for name in ("torch", "transformers", "trl", "peft") if name in found]
    yield from wrong or [Finding("ok", ", ".join([f"nbfinetune {__version__}", *main]))]


def _gpus() -> Iterator[Finding]:
    gpus, torch = visible_gpus(any_torch=True), call("nbfinetune.process.probe:torch_facts")
    install = "Install the build of torch for your driver: https://pytorch.org/get-started/locally/"
    if trouble := driver_trouble():
        yield Finding("problem", f"The NVIDIA GPU cannot be used: {trouble}.", DRIVER_FIX)
    elif not gpus:
        hidden = " CUDA_VISIBLE_DEVICES is set, and may hide some." * ("CUDA_VISIBLE_DEVICES" in os.environ)
        yield Finding("ok", f"No GPU, so runs here train on the CPU.{hidden}")
    elif not torch["built_for"]:
        level: Literal["note", "problem"] = "note" if gpus[0].amd_card else "problem"
        yield Finding(level, f"There is a {gpus[0].name}, and torch is built for the CPU alone.", install)
    elif torch["trouble"]:
        text = f"torch for {torch['built_for']} cannot use the {gpus[0].name}: {torch['trouble']}"
        yield Finding("problem", text, install)
    else:
        for gpu in gpus:
            memory = f"{gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free"
            yield Finding("ok", f"{gpu.index}: {gpu.name}, {memory}, torch for {torch['built_for']}")
        if obstacle := triton_obstacle():
            yield Finding("note", "Training will run without its GPU kernels, and so slower.", f"{obstacle}.")


def _host() -> Iterator[Finding]:
    free = free_host_memory()
    text = f"{usable_cores()} core(s), {free / GIB:.1f} GiB of memory free"
    yield Finding("ok", text) if free > 1.3 * GIB else Finding("note", text, "Shut down idle kernels.")


def _disk() -> Iterator[Finding]:
    from huggingface_hub import constants

    make_home_private()
    if exposed := [path for path in open_to_others() if path != home()]:  # that alone shows only names
        fix = "It is not yours, or its disk has no permissions. Set NBFINETUNE_HOME to another folder."
        yield Finding("problem", f"{exposed[0]} cannot be closed to other users.", fix)
    for path, variable in ((home(), "NBFINETUNE_HOME"), (Path(constants.HF_HUB_CACHE), "HF_HOME")):
        there = existing(path)
        free, move = free_disk(there), f"set {variable} to a folder elsewhere."
        if not (there.is_dir() and os.access(there, os.W_OK)):
            yield Finding("problem", f"{path} cannot be written.", f"Change the rights to {there}, or {move}")
        elif is_full(there):
            yield Finding("problem", f"{path}: the disk is full, or your quota is.", f"Free some, or {move}")
        elif free < _LITTLE_DISK:
            yield Finding("note", f"{path}: only {free / GIB:.1f} GiB free", f"Free some, or {move}")
        else:
            yield Finding("ok", f"{path}: {free / GIB:,.0f} GiB free")


def _mlflow() -> Iterator[Finding]:
    if not (uri := os.environ.get("MLFLOW_TRACKING_URI")) and not (home() / "mlflow.db").exists():
        yield Finding("ok", f"The first run makes the embedded store, in {home()}.")
        return
    store = redact(uri or str(home() / "mlflow.db"))
    if trouble := call("nbfinetune.tracking.probe:trouble"):
        fix = (
            "Start the server, or correct MLFLOW_TRACKING_URI and its credentials. Runs train meanwhile."
            if uri
            else f"After an upgrade of MLflow: mlflow db upgrade sqlite:///{store}"
        )
        yield Finding("problem", f"{store} cannot be read: {trouble}", fix)
    else:
        yield Finding("ok", f"{store} answers.")


def _slurm() -> Iterator[Finding]:
    for name in profiles():
        try:
            read_profile(name)
        except NbfinetuneError as error:
            yield Finding("problem", str(error), "Correct that file, or remove it.")
    if not shutil.which("sbatch"):
        yield Finding("ok", "Not here. To reach a cluster, name its login node in compute.host.")
        return
    try:
        said = subprocess.run(
            ["sinfo", "--noheader", "--format=%P"], capture_output=True, text=True, timeout=10
        )
        trouble = said.returncode and (said.stderr.strip().rpartition("\n")[2] or "it failed")
    except (OSError, subprocess.TimeoutExpired) as error:
        trouble = str(error)
    if trouble:
        fix = "`sinfo` must work for compute.slurm: check SLURM_CONF, or ask the cluster's admins."
        yield Finding("note", f"Slurm is installed, and does not answer: {trouble}", fix)
    else:
        yield Finding("ok", f"Partitions: {', '.join(said.stdout.split())}")


def _extension() -> Iterator[Finding]:
    from jupyter_core.paths import jupyter_config_path, jupyter_path
    from jupyter_server.extension.config import ExtensionConfigManager
    from jupyterlab_server.config import get_page_config

    folders = jupyter_path("labextensions")
    built = next(
        (path for folder in folders if (path := Path(folder, "nbfinetune/package.json")).exists()), None
    )
    disabled = get_page_config(folders).get("disabledExtensions", [])
    if not built:
        yield Finding(
            "note",
            "The JupyterLab extension is not installed, so there is no sidebar. All else works.",
            "Install nbfinetune from a wheel; or install Node.js 20 and then nbfinetune again.",
        )
    elif "nbfinetune" in disabled:
        yield Finding("warning", "The JupyterLab extension is off.", "jupyter labextension enable nbfinetune")
    elif not any(
        on and name.partition(".")[0] == "nbfinetune"
        for name, on in ExtensionConfigManager(read_config_path=jupyter_config_path())
        .get_jpserver_extensions()
        .items()
    ):
        yield Finding(
            "warning", "The server extension is off.", "jupyter server extension enable nbfinetune.server"
        )
    else:
        yield Finding("ok", f"nbfinetune {json.loads(built.read_bytes())['version']}, enabled")


_CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "versions": _versions,
    "gpus": _gpus,
    "host": _host,
    "disk": _disk,
    "mlflow": _mlflow,
    "slurm": _slurm,
    "extension": _extension,
}


def examine() -> Iterator[tuple[str, Finding]]:
    for topic, check in _CHECKS.items():
        try:
            yield from ((topic, finding) for finding in check())
        except Exception as error:  # the other checks may say why
            text = redact(str(error)).strip().partition("\n")[0]
            fix = f"A package may be broken or missing: {sys.executable} -m pip check"
            yield topic, Finding("problem", f"The check failed: {text}", fix)
