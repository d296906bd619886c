"""Checks a recipe, writes its run's folder, and starts the run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from nbfinetune.launch.attempt import start_attempt
from nbfinetune.launch.auto_register import start_registrar
from nbfinetune.launch.checks import check_machine, check_no_secrets
from nbfinetune.launch.follower import start_follower
from nbfinetune.launch.ssh.client import check_on_host, start_on_host
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.plan.hub import earlier_run
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.runs.files import write_text
from nbfinetune.runs.folder import RunFolder, home

_Start = Callable[..., None]
"""Takes the run's folder and the attempt's number."""


def write_recipe(folder: RunFolder, recipe: Recipe) -> None:
    folder.inputs.mkdir()
    frozen = freeze(_with_absolute_model(recipe), folder.inputs)
    write_text(folder.recipe_file, dump_yaml(frozen.model_dump(mode="json", exclude_unset=True)))


def start_run(
    recipe: Recipe, name: str, fill: Callable[[RunFolder, Recipe], None] = write_recipe
) -> RunFolder:
    """`fill` writes what the new folder needs before anything starts."""
    start = checked_start(recipe, name)
    folder = RunFolder.create(name)
    try:
        fill(folder, recipe)
        start(folder, 1)
    except BaseException:
        folder.remove()
        raise
    start_follower(folder)
    start_registrar(folder)
    return folder


def checked_start(recipe: Recipe, name: str) -> _Start:
    check_no_secrets(recipe.compute)
    if recipe.compute.host:
        return partial(start_on_host, start=check_on_host(recipe, name))
    start = partial(start_attempt, placement=check_before_launch(recipe))
    check_machine(recipe, RunFolder(home() / "runs" / name))
    return start


def _with_absolute_model(recipe: Recipe) -> Recipe:
    """A resume may come from another folder."""
    changes: dict[str, str] = {}
    for key in ("model", "teacher"):
        if name := getattr(recipe, key):
            path = run.path if (run := earlier_run(name)) else Path(name).expanduser().absolute()
            changes |= {key: str(path)} if path.is_dir() else {}
    return recipe.model_copy(update=changes)
