"""The `train:` keys that pass through to the installed TRL and Transformers."""

import ast
import functools
import importlib.util
import math
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.grpo import GrpoSettings
from nbfinetune.recipe.messages import all_keys, unknown_key
from nbfinetune.recipe.tasks import OBJECTIVES, TASKS, library_keys, loss_type, objective_of
from nbfinetune.recipe.train import REFUSED


@functools.cache
def _fields(package: str, file: str, name: str) -> frozenset[str]:
    # Read from the source: importing these classes takes seconds, and brings torch into the kernel.
    spec = importlib.util.find_spec(package)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    if path is None or not path.is_file():
        return frozenset()
    return frozenset(
        line.target.id
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name == name
        for line in node.body
        if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name)
    )


def transformers_keys() -> frozenset[str]:
    return _fields("transformers", "training_args.py", "TrainingArguments")


def _config_keys(config: str | None) -> frozenset[str]:
    """Those that one of TRL's classes adds to Transformers' own."""
    file = f"trainer/{(config or '').removesuffix('Config').lower()}_config.py"
    return _fields("trl", file, config) if config else frozenset()


def trainer_keys(task: str | None = "chat") -> list[str]:
    """Of all the task's objectives, or with no task of all: the data will then tell.

    Empty if the libraries' source cannot be read; the run's preparation then does the check.
    """
    objectives = [OBJECTIVES[name] for name in (TASKS[task].objectives if task else OBJECTIVES)]
    if not (_config_keys("SFTConfig") and transformers_keys()):
        return []
    own = ({*each.settings, *_config_keys(each.trl_config)} for each in objectives)
    return sorted(transformers_keys().union(*own) - REFUSED.keys())


def check_trainer_keys(recipe: Recipe) -> None:
    given = recipe.train.passed_through
    if recipe.task and TASKS[recipe.task].on_policy:
        _check_grpo(recipe)
    if recipe.task:
        _check_loss_type(recipe, recipe.task)
    if given and (known := trainer_keys(recipe.task)):
        keys = [key for key, _ in all_keys(Recipe)]
        close = keys + [f"train.{key}" for key in known]
        if unknown := [unknown_key(f"train.{key}", close) for key in given if key not in known]:
            raise InputError("\n".join(unknown))
    if recipe.task:
        check_objective_keys(recipe, recipe.task)


def _check_grpo(recipe: Recipe) -> None:
    settings = GrpoSettings.of(recipe.train)
    if settings.num_generations < 2 and (recipe.reward or not recipe.teacher):
        raise InputError("train.num_generations: must be 2 or more, as a prompt's completions are compared.")
    if (weights := settings.reward_weights) is not None and len(weights) != len(recipe.reward):
        raise InputError(
            f"train.reward_weights: it has {len(weights)} weights for {len(recipe.reward)} reward "
            "functions. Give one for each."
        )
    if recipe.lora and recipe.lora.lora_dropout:
        raise InputError(
            "lora.lora_dropout: GRPO must train the very model that it samples from. Remove the key."
        )
    if "neftune_noise_alpha" in recipe.train.passed_through:
        raise InputError(
            "train.neftune_noise_alpha: GRPO must train the very model that it samples from. Remove the key."
        )


def _check_loss_type(recipe: Recipe, task: str) -> None:
    chosen = loss_type(recipe.train)
    # TRL has a loss of its own called sft, which it can add to DPO's.
    if chosen != "sft" and chosen not in TASKS[task].objectives:
        for name in (name for name, other in TASKS.items() if chosen in other.objectives):
            raise InputError(
                f"train.loss_type: {chosen} is for `task: {name}`, and this run's task is {task}."
            )


def check_objective_keys(recipe: Recipe, task: str) -> None:
    """A key of another objective would have no effect."""
    train, objective = recipe.train, objective_of(task, recipe.train)
    for key, default in () if TASKS[task].on_policy else objective.settings.items():
        value = train.passed_through.get(key, default)
        if isinstance(default, bool) and not isinstance(value, bool):
            raise InputError(f"train.{key}: must be true or false, not {value!r}.")
        if not isinstance(default, bool) and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise InputError(f"train.{key}: must be a number, 0 or more, not {value!r}.")
    _check_loss_type(recipe, task)
    if trainer_keys(task):
        for key in (
            library_keys(task, train).keys() - transformers_keys() - _config_keys(objective.trl_config)
        ):
            takes = f" Its own keys are {', '.join(objective.settings)}." * bool(objective.settings)
            raise InputError(f"train.{key}: {objective.title} has no such key. Remove it.{takes}")
