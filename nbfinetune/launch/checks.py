"""What must hold before a run is launched, and what `--dry-run` shows of the launch."""

import shlex
import shutil
import subprocess

from nbfinetune.errors import InputError
from nbfinetune.launch import container, slurm
from nbfinetune.launch.script import launch_script, supervisor_command
from nbfinetune.plan.engine import choose_precision
from nbfinetune.plan.hardware.placement import Placement, visible_gpus
from nbfinetune.recipe import Compute, Recipe
from nbfinetune.recipe.function import Function
from nbfinetune.runs.folder import RunFolder
from nbfinetune.secrets import is_secret_name, redact


def check_no_secrets(compute: Compute) -> None:
    """Refuses those that give themselves away, as the recipe is stored. Views hide the other values too."""
    texts = {f"env.{name}": value for name, value in compute.env.items()} | {"setup": compute.setup or ""}
    texts |= {f"slurm.{name}": str(value) for name, value in (compute.slurm or {}).items()}
    for key, text in texts.items():
        if redact(text) != text or (key.startswith("env.") and is_secret_name(key)):
            raise InputError(
                f"compute.{key} holds a secret, which would be stored with the run. Remove it, and export it "
                "where you start the run (a job inherits it), or `source` a private file in compute.setup."
            )


def check_settings(asked: Recipe | Function, folder: RunFolder) -> None:
    """Needs neither Slurm nor a container runtime."""
    compute = asked.compute
    if compute.setup:
        parsed = subprocess.run(["bash", "-n"], input=compute.setup, capture_output=True, text=True)
        if said := parsed.stderr.strip():  # an unclosed here-document is only a warning
            cause = said.splitlines()[0].partition(" near ")[0]  # the rest quotes it
            raise InputError(f"compute.setup is not valid bash: {cause.removeprefix('bash: ')}")
    if compute.container:
        container.mounts(asked, folder)
        if compute.container.runtime == "pyxis" and compute.slurm is None:
            raise InputError(
                "compute.container: pyxis is part of Slurm. Add `slurm:`, or use another runtime."
            )
        if "environment" in compute.stage:
            raise InputError("compute.stage: a container brings its own environment. Remove `environment`.")


def check_machine(asked: Recipe | Function, folder: RunFolder) -> None:
    compute = asked.compute
    check_settings(asked, folder)
    if compute.slurm is not None:
        slurm.check_accepted(compute, folder)
    elif compute.container and not (compute.setup or shutil.which(runtime := compute.container.runtime)):
        raise InputError(
            f"compute.container: there is no {runtime} here. Install it, or load it in compute.setup."
        )


def describe_launch(recipe: Recipe, folder: RunFolder, placement: Placement) -> str:
    compute = recipe.compute
    check_settings(recipe, folder)
    where = f"{placement.ranks} rank(s) on the {'GPU' if placement.on_gpu else 'CPU'}"
    if compute.slurm is None:
        where += f", in {choose_precision(recipe, placement)[0]}"
    text = f"Launch script. The supervisor prepares the data, then starts {where}.\n"
    if compute.slurm is None and not (compute.container or compute.setup or compute.env):
        return text + shlex.join(supervisor_command(folder, 1))
    text += launch_script(recipe, folder, 1)
    if compute.container and compute.container.runtime != "pyxis":
        words, _ = container.command(recipe, folder, 1, visible_gpus(any_torch=True) * placement.on_gpu)
        text += "\n# Each node runs this, with its own GPUs and the fetched model's folders:\n"
        text += f"# {shlex.join(words)}"
    return text
