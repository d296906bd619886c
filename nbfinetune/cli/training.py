"""Commands that start, follow and stop a run."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from nbfinetune.api.finetune import default_name, finetune, recipes_of
from nbfinetune.api.run import Run
from nbfinetune.api.sweep import Sweep, run_or_sweep
from nbfinetune.cli.arguments import Detach, Overrides, RunName
from nbfinetune.cli.follow import follow
from nbfinetune.cli.sweeps import follow_sweep
from nbfinetune.errors import InputError
from nbfinetune.launch.checks import check_no_secrets, describe_launch
from nbfinetune.launch.script import environment_script
from nbfinetune.launch.ssh.client import check_on_host
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.plan.profiles import with_profile
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import dump_yaml, load_recipe, parse_overrides, with_overrides
from nbfinetune.runs.folder import RunFolder, check_name, home
from nbfinetune.secrets import masked


def run(
    recipe: Annotated[Path, typer.Argument(help="A YAML file.")],
    overrides: Overrides = None,
    name: Annotated[
        str | None, typer.Option(help="What to call the run. A taken name gets -2, -3, ...")
    ] = None,
    detach: Detach = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the whole recipe and the launch script; start nothing.")
    ] = False,
) -> None:
    """Train, and wait for the end."""
    loaded = load_recipe(recipe, parse_overrides(overrides or []))
    if dry_run and loaded.sweep:
        name = name or default_name(loaded)
        print(
            "---\n".join(_dry_run(each, f"{name}.{n}") for n, each in enumerate(recipes_of(loaded), 1)),
            end="",
        )
    elif dry_run:
        print(_dry_run(loaded, name or default_name(loaded)), end="")
    else:
        attend(finetune(loaded, name), detach)


def _dry_run(recipe: Recipe, name: str) -> str:
    check_name(name)
    recipe = with_profile(recipe)
    check_no_secrets(recipe.compute)
    if recipe.compute.host:
        launch = f"On {recipe.compute.host}. {check_on_host(recipe, name, dry_run=True)['launch']}"
    else:
        launch = describe_launch(recipe, RunFolder(home() / "runs" / name), check_before_launch(recipe))
    with tempfile.TemporaryDirectory() as inputs:
        recipe = freeze(recipe, Path(inputs))
    if "JPY_PARENT_PID" in os.environ:  # `!nbfinetune` in a cell, whose output is saved
        hidden = masked({"env": recipe.compute.env, "setup": recipe.compute.setup}, "compute")
        recipe = recipe.model_copy(update={"compute": recipe.compute.model_copy(update=hidden)})
    if script := environment_script(recipe.compute):
        launch = f"{launch.rstrip()}\n\nenvironment.sh, which that sources:\n{script}"
    # As comments, so that the whole of it is a recipe.
    comments = "".join(f"# {line}".rstrip() + "\n" for line in launch.splitlines())
    return f"{dump_yaml(recipe.model_dump(mode='json'))}\n{comments}"


def wait(name: RunName) -> None:
    """Follow a run, or a sweep, until it ends."""
    attend(run_or_sweep(name), detach=False)


def stop(
    name: RunName,
    force: Annotated[bool, typer.Option("--force", help="At once, with no checkpoint.")] = False,
) -> None:
    """End a run, with a checkpoint at the step reached."""
    stopped = run_or_sweep(name)
    stopped.stop(force=force)
    print(f"{stopped.name}: {stopped.status}")


def resume(name: RunName, overrides: Overrides = None, detach: Detach = False) -> None:
    """Go on with a stopped or failed run, from its last checkpoint. Only compute.* can be changed."""
    keys = with_overrides({}, parse_overrides(overrides or []))
    if keys.keys() - {"compute"} or not isinstance(compute := keys.get("compute", {}), dict):
        raise InputError("A resume can change only where the run trains, as in compute.gpus=4.")
    attend(run_or_sweep(name).resume(**compute), detach)


def attend(started: Run | Sweep, detach: bool) -> None:
    if detach:
        print(started.name)
    elif isinstance(started, Sweep):
        follow_sweep(started)
    else:
        follow(started)
