"""Starts a run, or the runs of a sweep."""

import itertools
import re
import time
from pathlib import Path
from typing import Any

from nbfinetune.api.run import Run
from nbfinetune.api.standings import makes_scores_unlike
from nbfinetune.api.start import checked_start, start_run, write_recipe
from nbfinetune.api.sweep import Sweep
from nbfinetune.errors import InputError
from nbfinetune.launch.follower import start_follower
from nbfinetune.launch.team import teams_for
from nbfinetune.plan.hardware.placement import visible_gpus
from nbfinetune.plan.memory.usage import HOST_OF_A_GPU_RANK
from nbfinetune.plan.profiles import with_profile
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.grid import HALVING, points_of
from nbfinetune.recipe.load import RecipeLike, given_keys, load_recipe, with_key
from nbfinetune.runs.folder import RunFolder, check_name, home
from nbfinetune.runs.sweeps import Member
from nbfinetune.system import free_host_memory


def finetune(recipe: RecipeLike, name: str | None = None) -> Any:
    """Starts training in the background, and returns its Run at once; with `sweep:`, a Sweep.

    `recipe` is a Recipe, a dict, or the path of a YAML file. If a run called `name` exists,
    this one is called `name-2`, and so on: a run is never overwritten.
    """
    recipe = load_recipe(recipe)
    name = default_name(recipe) if name is None else name
    check_name(name)
    if recipe.sweep:
        return _start_sweep(recipes_of(recipe), name, HALVING in recipe.sweep)
    return Run(start_run(with_profile(recipe), name).path)


def recipes_of(recipe: Recipe) -> list[Recipe]:
    """One for each run, with its profile's keys written out."""
    keys = {key: value for key, value in given_keys(recipe).items() if key != "sweep"}
    if HALVING in recipe.sweep:
        keys = _for_halving(recipe, keys)
    recipes = []
    for point in points_of(recipe.sweep):
        try:
            # As elsewhere, `data` alone stands for the source, and leaves the section's other keys.
            changes = {"data.source" if key == "data" else key: value for key, value in point.items()}
            recipes.append(with_profile(load_recipe(keys, changes)))
        except InputError as error:
            raise InputError(f"sweep: {error}" if point else str(error)) from None
    return recipes


def _for_halving(recipe: Recipe, keys: dict[str, Any]) -> dict[str, Any]:
    if recipe.data.eval is None or recipe.train.eval_strategy == "no":
        raise InputError("sweep: halving ranks the runs by their evaluations. Add `eval: 0.1` under `data:`.")
    if recipe.compute.host:
        raise InputError("sweep: halving does not work with compute.host. Start the sweep on that host.")
    if unlike := [key for key in recipe.sweep if makes_scores_unlike(key, recipe.task == "grpo")]:
        raise InputError(
            f"sweep: runs that differ in {unlike[0]} have eval scores that cannot be compared, so "
            "halving could stop the better one. Remove one of the two keys."
        )
    return with_key(keys, "data.eval", 0.1) if recipe.data.eval == "auto" else keys


def _start_sweep(recipes: list[Recipe], wanted: str, halving: bool) -> Sweep:
    """All of its runs, or none."""
    taken = {re.sub(r"\.\d+$", "", path.name) for path in home().glob("runs/*")}
    names = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
    name = next(name for name in names if name not in taken)
    starts = [checked_start(recipe, f"{name}.{number}") for number, recipe in enumerate(recipes, 1)]
    at_once = runs_at_once(recipes)
    folders: list[RunFolder] = []
    try:
        for number, recipe in enumerate(recipes, 1):
            folders.append(RunFolder.create(f"{name}.{number}"))
            Member(name, number, at_once, halving).write(folders[-1])
            write_recipe(folders[-1], recipe)
        with teams_for(recipes, at_once) as teams:
            for folder, start, team in zip(folders, starts, teams, strict=True):
                start(folder, 1, **{"team": team} if team else {})
    except BaseException:
        for folder in reversed(folders):
            if folder.info.exists():
                Run(folder.path).stop(force=True)
            folder.remove()
        raise
    for folder in folders:
        start_follower(folder)
    return Sweep(name)


def default_name(recipe: Recipe) -> str:
    model = re.sub(r"[^\w.]+", "-", Path(recipe.model).name.lower())[:50].strip("-.")
    return f"{model or 'run'}-{time.strftime('%m%d-%H%M')}"


def runs_at_once(recipes: list[Recipe]) -> int | None:
    """How many of a sweep's runs this machine has room for. None where others do the queueing."""
    computes = [recipe.compute for recipe in recipes]
    if all(compute.slurm is not None or compute.host for compute in computes):
        return None
    gpus = visible_gpus()
    # On a CPU one run takes every core. Named GPUs are shared, and offloading fills the host's memory.
    if any(c.processes or c.gpus == 0 or isinstance(c.gpus, list) or c.offload for c in computes) or not gpus:
        return 1
    ranks = max(c.gpus if isinstance(c.gpus, int) else 1 for c in computes)
    return max(min(len(gpus), free_host_memory() // HOST_OF_A_GPU_RANK) // ranks, 1)
