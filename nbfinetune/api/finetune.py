"""Starts a run."""

import re
import time
from functools import partial
from pathlib import Path

from nbfinetune.api.run import Run
from nbfinetune.launch.attempt import start_attempt
from nbfinetune.launch.checks import check_machine, check_no_secrets
from nbfinetune.launch.follower import start_follower
from nbfinetune.launch.ssh.client import check_on_host, start_on_host
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.plan.hub import earlier_run
from nbfinetune.plan.profiles import with_profile
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import RecipeLike, dump_yaml, load_recipe
from nbfinetune.runs.files import write_text
from nbfinetune.runs.folder import RunFolder, check_name, home


def finetune(recipe: RecipeLike, name: str | None = None) -> Run:
    """Starts training in the background, and returns at once.

    `recipe` is a Recipe, a dict, or the path of a YAML file. If a run called `name` exists,
    this one is called `name-2`, and so on: a run is never overwritten.
    """
    recipe = with_profile(load_recipe(recipe))
    name = default_name(recipe) if name is None else name
    check_name(name)
    check_no_secrets(recipe.compute)
    if recipe.compute.host:
        start = partial(start_on_host, start=check_on_host(recipe, name))
    else:
        start = partial(start_attempt, placement=check_before_launch(recipe))
        check_machine(recipe, RunFolder(home() / "runs" / name))
    folder = RunFolder.create(name)
    try:
        folder.inputs.mkdir()
        frozen = freeze(_with_absolute_model(recipe), folder.inputs)
        write_text(folder.recipe_file, dump_yaml(frozen.model_dump(mode="json", exclude_unset=True)))
        start(folder, 1)
    except BaseException:
        folder.remove()
        raise
    folder.publish()
    start_follower(folder)
    return Run(folder.path)


def default_name(recipe: Recipe) -> str:
    model = re.sub(r"[^\w.]+", "-", Path(recipe.model).name.lower())[:50].strip("-.")
    return f"{model or 'run'}-{time.strftime('%m%d-%H%M')}"


def _with_absolute_model(recipe: Recipe) -> Recipe:
    """A resume may come from another folder."""
    run = earlier_run(recipe.model)
    path = run.path if run else Path(recipe.model).expanduser().absolute()
    return recipe.model_copy(update={"model": str(path)}) if path.is_dir() else recipe
