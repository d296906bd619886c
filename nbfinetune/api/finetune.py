"""Starts a run, or the runs of a sweep."""

import itertools
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nbfinetune.api.run import Run
from nbfinetune.api.sweep import Sweep
from nbfinetune.errors import InputError
from nbfinetune.launch.attempt import start_attempt
from nbfinetune.launch.auto_register import start_registrar
from nbfinetune.launch.checks import check_machine, check_no_secrets
from nbfinetune.launch.follower import start_follower
from nbfinetune.launch.ssh.client import check_on_host, start_on_host
from nbfinetune.plan.decide import check_before_launch
from nbfinetune.plan.hardware.placement import visible_gpus
from nbfinetune.plan.hub import earlier_run
from nbfinetune.plan.memory.usage import HOST_OF_A_GPU_RANK
from nbfinetune.plan.profiles import with_profile
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.grid import points_of
from nbfinetune.recipe.load import RecipeLike, dump_yaml, given_keys, load_recipe
from nbfinetune.runs.files import write_text
from nbfinetune.runs.folder import RunFolder, check_name, home
from nbfinetune.runs.sweeps import Member
from nbfinetune.system import free_host_memory

_Start = Callable[[RunFolder, int], None]


def finetune(recipe: RecipeLike, name: str | None = None) -> Any:
    """Starts training in the background, and returns its Run at once; with `sweep:`, a Sweep.

    `recipe` is a Recipe, a dict, or the path of a YAML file. If a run called `name` exists,
    this one is called `name-2`, and so on: a run is never overwritten.
    """
    recipe = load_recipe(recipe)
    name = default_name(recipe) if name is None else name
    check_name(name)
    if recipe.sweep:
        return _start_sweep(recipes_of(recipe), name)
    recipe = with_profile(recipe)
    start = _checked(recipe, name)
    folder = RunFolder.create(name)
    try:
        _write_recipe(folder, recipe)
        start(folder, 1)
    except BaseException:
        folder.remove()
        raise
    start_follower(folder)
    start_registrar(folder)
    return Run(folder.path)


def recipes_of(recipe: Recipe) -> list[Recipe]:
    """One for each run, with its profile's keys written out."""
    keys = {key: value for key, value in given_keys(recipe).items() if key != "sweep"}
    recipes = []
    for point in points_of(recipe.sweep):
        try:
            # As elsewhere, `data` alone stands for the source, and leaves the section's other keys.
            changes = {"data.source" if key == "data" else key: value for key, value in point.items()}
            recipes.append(with_profile(load_recipe(keys, changes)))
        except InputError as error:
            raise InputError(f"sweep: {error}" if point else str(error)) from None
    return recipes


def _checked(recipe: Recipe, name: str) -> _Start:
    check_no_secrets(recipe.compute)
    if recipe.compute.host:
        return partial(start_on_host, start=check_on_host(recipe, name))
    start = partial(start_attempt, placement=check_before_launch(recipe))
    check_machine(recipe, RunFolder(home() / "runs" / name))
    return start


def _write_recipe(folder: RunFolder, recipe: Recipe) -> None:
    folder.inputs.mkdir()
    frozen = freeze(_with_absolute_model(recipe), folder.inputs)
    write_text(folder.recipe_file, dump_yaml(frozen.model_dump(mode="json", exclude_unset=True)))


def _start_sweep(recipes: list[Recipe], wanted: str) -> Sweep:
    """All of its runs, or none."""
    taken = {re.sub(r"\.\d+$", "", path.name) for path in home().glob("runs/*")}
    names = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
    name = next(name for name in names if name not in taken)
    starts = [_checked(recipe, f"{name}.{number}") for number, recipe in enumerate(recipes, 1)]
    at_once = runs_at_once(recipes)
    folders: list[RunFolder] = []
    try:
        for number, recipe in enumerate(recipes, 1):
            folders.append(RunFolder.create(f"{name}.{number}"))
            Member(name, number, at_once).write(folders[-1])
            _write_recipe(folders[-1], recipe)
        for folder, start in zip(folders, starts, strict=True):
            start(folder, 1)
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


def _with_absolute_model(recipe: Recipe) -> Recipe:
    """A resume may come from another folder."""
    changes: dict[str, str] = {}
    for key in ("model", "teacher"):
        if name := getattr(recipe, key):
            path = run.path if (run := earlier_run(name)) else Path(name).expanduser().absolute()
            changes |= {key: str(path)} if path.is_dir() else {}
    return recipe.model_copy(update=changes)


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
