"""Turns pydantic's validation errors into messages that name the key and the fix."""

import difflib
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def all_keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key under a section, dotted, with its field."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        inner = _section_in(field.annotation)
        if inner not in (None, section):
            yield from all_keys(inner, f"{prefix}{name}.")


def unknown_key(key: str, known: Iterable[str]) -> str:
    """The message for a dotted key that does not exist: the nearest in its section, or else in any."""
    section, _, name = key.rpartition(".")
    parts = [other.rpartition(".") for other in known]
    siblings = [leaf for parent, _, leaf in parts if parent == section]
    anywhere = {leaf: parent + dot + leaf for parent, dot, leaf in reversed(parts)}
    if name in anywhere:
        return f"{key}: unknown key. Did you mean {anywhere[name]}?"
    habit = _HABITS.get(name, "").rpartition(".")[2]
    close = [habit] if habit else difflib.get_close_matches(name, siblings, 1, 0.65)
    if close and close[0] in siblings:
        return f"{key}: unknown key. Did you mean {close[0]}?"
    if close := close or difflib.get_close_matches(name, anywhere, 1, 0.8):
        return f"{key}: unknown key. Did you mean {anywhere.get(close[0], close[0])}?"
    listed = ", ".join(siblings[:30]) + (" and more" if siblings[30:] else "")
    return f"{key}: unknown key. The keys here are {listed}."


# Names that other tools use, too unlike ours for spelling to find.
_HABITS = {
    "lr": "learning_rate",
    "rank": "r",
    "lora_rank": "r",
    "alpha": "lora_alpha",
    "epochs": "num_train_epochs",
    "steps": "max_steps",
    "batch_size": "per_device_train_batch_size",
    "max_seq_length": "max_length",
    "dataset": "data",
    "base_model": "model",
    "reward_funcs": "reward",
    "environment": "environment_factory",
}


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    known = [key for key, _ in all_keys(root)]
    unknown: list[str] = []
    wrong: dict[str, list[Any]] = {}
    for problem in error.errors():
        # A location also holds list indices and the names of a union's members.
        key = ""
        for part in problem["loc"]:
            if (longer := f"{key}.{part}".lstrip(".")) in known:
                key = longer
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            unknown.append(f"{key}.{problem['loc'][-1]}".lstrip("."))
        else:
            wrong[key] = [*wrong.get(key, []), problem]
    lines = [unknown_key(key, known) for key in unknown]
    for key, problems in wrong.items():
        # `lora` is a section or false; a fault inside the section also fails as "should be false".
        if not any(other.startswith(f"{key}.") for other in [*wrong, *unknown]):
            lines.append(_wrong_value(key, problems))
    return "\n".join(dict.fromkeys(lines))


def _wrong_value(key: str, problems: list[Any]) -> str:
    first = problems[0]
    if first["type"] == "missing":
        return f"{key}: missing. Add it to the recipe."
    if ours := [problem for problem in problems if problem["type"] == "value_error"]:
        return f"{key or 'recipe'}: {str(ours[0]['ctx']['error']).rstrip('.')}."
    allowed = [
        "a section of keys" if problem["type"] == "model_type" else problem["msg"].split(", unable to")[0]
        for problem in problems
    ]
    rule = " or ".join(dict.fromkeys(text.removeprefix("Input should be ") for text in allowed))
    rule = f"must be {rule}" if first["msg"].startswith("Input should be") else rule[0].lower() + rule[1:]
    given = first["input"]
    shown = repr(given)[:60] if isinstance(given, str | int | float | None) else f"a {type(given).__name__}"
    return f"{key}: {rule}, not {shown}."
