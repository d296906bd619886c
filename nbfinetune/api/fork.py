"""Starts a run from another's checkpoint, with changes to its recipe."""

import shutil
from collections.abc import Mapping
from functools import partial
from typing import Any

from nbfinetune.api.charts import main_curve
from nbfinetune.api.standings import flat_settings
from nbfinetune.api.start import start_run, write_recipe
from nbfinetune.errors import InputError
from nbfinetune.launch.ssh.client import checkpoints_on_host
from nbfinetune.plan.decide import count_steps
from nbfinetune.plan.fork import Fork
from nbfinetune.plan.hardware.placement import visible_gpus
from nbfinetune.plan.moving import placement_to_resume
from nbfinetune.plan.plan import Plan
from nbfinetune.plan.profiles import overlaid
from nbfinetune.recipe import Compute, Recipe, Train
from nbfinetune.recipe.data import Data, is_section
from nbfinetune.recipe.exclude import row_ids
from nbfinetune.recipe.load import dump_yaml, given_keys, load_recipe
from nbfinetune.runs.checkpoints import choose_checkpoint, whole_checkpoints
from nbfinetune.runs.files import link_or_copy, read_json, write_json, write_text
from nbfinetune.runs.folder import RunFolder, check_name

_FIXED = {
    **dict.fromkeys(("model", "revision", "load_in_4bit", "lora", "special_tokens", "task"), "the model"),
    **dict.fromkeys(("train.optim", "train.bf16", "train.fp16"), "the optimizer's state"),
    **dict.fromkeys(("compute.strategy", "compute.offload", "compute.deepspeed"), "the checkpoint's form"),
    **dict.fromkeys(("compute.host", "compute.profile"), "its place"),
}
_SECTIONS = {"train": Train.model_fields, "data": Data.model_fields, "compute": Compute.model_fields}


def _dotted(changes: Mapping[str, Any]) -> dict[str, Any]:
    """`max_steps=9`, `train={"max_steps": 9}` and `"train.max_steps"` are the same."""
    found: dict[str, Any] = {}
    for key, value in changes.items():
        if key in _SECTIONS and is_section(value):
            found |= {f"{key}.{inner}": item for inner, item in given_keys(value).items()}
        elif key == "data":
            found["data.source"] = value
        elif "." in key or key in Recipe.model_fields:
            found[key] = value
        else:
            section = next((name for name, keys in _SECTIONS.items() if key in keys), "train")
            found[f"{section}.{key}"] = value
    return found


def _changed_recipe(parent: Recipe, changes: dict[str, Any]) -> Recipe:
    if "sweep" in {key.partition(".")[0] for key in changes}:
        raise InputError("A fork is one run. Fork once for each setting, and compare the forks.")
    keys = {key: value for key, value in given_keys(parent).items() if key != "register_as"}
    for given, dropped in (
        ("num_train_epochs", "max_steps"),
        ("warmup_ratio", "warmup_steps"),
        ("warmup_steps", "warmup_ratio"),
    ):
        if f"train.{given}" in changes:
            keys = keys | {"train": {k: v for k, v in keys.get("train", {}).items() if k != dropped}}
    try:
        excluded = row_ids(changes.get("data.exclude"))
    except ValueError as error:
        raise InputError(f"data.exclude: {error}.") from None
    # What the parent left out stays out. A line's number means nothing in another source.
    inherited = [name for name in parent.data.exclude if "#" in name or "data.source" not in changes]
    changes = changes | {"data.exclude": inherited + excluded}
    compute = {key.partition(".")[2]: value for key, value in changes.items() if key.startswith("compute.")}
    others = {key: value for key, value in changes.items() if not key.startswith("compute.")}
    return load_recipe(keys, others).model_copy(
        update={"compute": overlaid(given_keys(parent.compute), compute)}
    )


def _differences(parent: Recipe, recipe: Recipe, changes: Mapping[str, Any]) -> list[str]:
    """A source or function that is given again counts as changed: its name says nothing of its content."""
    whole = ("data.source", "data.formatting_func", "reward", "tools", "environment_factory", "samples")
    given = [key for key in changes if key in whole or (key == "data.eval" and recipe.data.eval_parts())]
    left_out: Any = {key: True for key in whole if "." not in key} | {"data": {"source", "formatting_func"}}
    left_out["data"] |= {"eval"} if "data.eval" in given else set()
    before, after = (dict(flat_settings(each.model_dump(exclude=left_out))) for each in (parent, recipe))
    return given + [key for key in dict.fromkeys([*before, *after]) if before.get(key) != after.get(key)]


def fork_run(parent: RunFolder, step: Any, name: str | None, changes: Mapping[str, Any]) -> RunFolder:
    before, changes = parent.recipe(), _dotted(changes)
    check_name(name := f"{parent.name[:70]}-fork" if name is None else name)
    kept = checkpoints_on_host(parent) if parent.remote.exists() else whole_checkpoints(parent)
    step = choose_checkpoint(parent, kept, "last" if step is None else step).step
    recipe = _changed_recipe(before, changes)
    changed = _differences(before, recipe, changes)
    for key in changed:
        if fixed := next((each for each in _FIXED if f"{key}.".startswith(f"{each}.")), None):
            raise InputError(
                f"A fork cannot change {key}, since it keeps {_FIXED[fixed]}. For that, start a new run, "
                f"perhaps with `model: {parent.name}`."
            )
    plan = Plan.of(parent)
    fork = Fork(parent=parent.name, step=step, changed=changed, plan=plan, curve=main_curve(parent, step))
    if recipe.train.max_steps or (fork.keeps_data and fork.keeps_batch and not fork.changes("train.packing")):
        units = plan.steps_per_epoch * plan.global_batch
        fork.check_has_steps(count_steps(recipe.train, units, plan.world_size, plan.task, fork)[2])
    if not parent.remote.exists():
        placement_to_resume(parent, recipe.compute)
    if plan.device == "cpu" and recipe.compute.gpus is None and visible_gpus():
        recipe = recipe.model_copy(update={"compute": recipe.compute.model_copy(update={"gpus": 0})})
    return start_run(recipe, name, partial(_fill, fork, parent))


def _fill(fork: Fork, parent: RunFolder, folder: RunFolder, recipe: Recipe) -> None:
    if fork.keeps_data and not (parent.remote.exists() or fork.changes("samples")):
        folder.inputs.mkdir()  # it takes the parent's tokens, so the data's files need not be there any more
    else:
        write_recipe(folder, recipe)
        recipe = folder.recipe()
    if parent.remote.exists():
        write_json(folder.fork, fork.model_dump(mode="json") | {"on_host": read_json(parent.remote)["name"]})
    else:
        fork.take_from(parent, folder)
    # With its own links to the notebook's values, it does not need the parent's folder.
    own = folder.inputs / "parent"
    if parent.inputs.is_dir():
        shutil.copytree(parent.inputs, own, copy_function=link_or_copy)

    def moved(value: Any) -> Any:
        if isinstance(value, dict | list):
            return (
                {k: moved(v) for k, v in value.items()}
                if isinstance(value, dict)
                else list(map(moved, value))
            )
        is_inside = isinstance(value, str) and value.startswith(f"{parent.inputs}/")
        return f"{own}{value.removeprefix(str(parent.inputs))}" if is_inside else value

    write_text(folder.recipe_file, dump_yaml(moved(recipe.model_dump(mode="json", exclude_unset=True))))
