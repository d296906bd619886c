"""The `train:` keys that pass through to the installed TRL and Transformers."""

import ast
import functools
import importlib.util
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.messages import all_keys, unknown_key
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


def trainer_keys(task: str | None = "chat") -> list[str]:
    """Empty if the libraries' source cannot be read; the run's preparation then does the check."""
    sft = _fields("trl", "trainer/sft_config.py", "SFTConfig")
    dpo = _fields("trl", "trainer/dpo_config.py", "DPOConfig")
    trl_keys = {"prefer": dpo, None: sft | dpo}.get(task, sft)  # with no task, the data will tell
    if not (trl_keys and transformers_keys()):
        return []
    return sorted((trl_keys | transformers_keys()) - REFUSED.keys())


def check_trainer_keys(recipe: Recipe) -> None:
    given = recipe.train.passed_through
    if given and (known := trainer_keys(recipe.task)):
        keys = [key for key, _ in all_keys(Recipe)]
        close = keys + [f"train.{key}" for key in known]
        if unknown := [unknown_key(f"train.{key}", close) for key in given if key not in known]:
            raise InputError("\n".join(unknown))
