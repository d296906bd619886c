"""Reads a recipe from YAML, applies dotted overrides, and writes it back."""

import codecs
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML, YAMLError

from nbfinetune.errors import InputError
from nbfinetune.recipe import axolotl, llamafactory
from nbfinetune.recipe.schema import Recipe

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # counted with aliases expanded, which is how a small file becomes a huge one

_USUAL_CAUSES = {
    "\n\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": "It has no-break spaces, as text copied from a web page can: retype them.",
    "```": "Remove the lines with ```.",
}

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def parse_yaml(text: str, where: str = "the recipe") -> Any:
    """YAML 1.2, so that `2e-4` is a number and `no` and `12:00:00` are text. Builds plain values only."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{where} is over 1 MiB. Keep data in a file of its own, and name that in `data:`.")
    try:
        value = YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        # Only the first words: the rest can quote values from the file.
        problem = str(getattr(error, "problem", None) or error).split(" with value")[0].splitlines()[0]
        hint = "".join(f" {hint}" for sign, hint in _USUAL_CAUSES.items() if sign in text)
        raise InputError(f"{where}{line}: not valid YAML: {problem}.{hint}") from None
    except (RecursionError, ValueError, TypeError) as error:
        raise InputError(f"{where}: not valid YAML: {error}.") from None
    pending, seen = [value], 0
    while pending:
        item = pending.pop()
        pending += item.values() if isinstance(item, dict) else item if isinstance(item, list) else []
        if (seen := seen + 1) + len(pending) > MAX_VALUES:
            raise InputError(f"{where} expands to over {MAX_VALUES:,} values. Remove its nested aliases.")
    return value


def parse_keys(text: str, where: str = "the recipe") -> dict[str, Any]:
    keys = parse_yaml(text, where)
    if keys is not None and not (isinstance(keys, dict) and all(isinstance(key, str) for key in keys)):
        raise InputError(f"{where} must be lines of `key: value`, such as `model: ...` and `data: ...`.")
    return keys or {}


def read_keys(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    try:
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    return parse_keys(text, str(path))


def given_keys(value: Any) -> Any:
    """The keys that were set, as nested dicts. Notebook values stay the objects they are."""
    if isinstance(value, BaseModel):
        return {key: given_keys(item) for key, item in value if key in value.model_fields_set}
    if isinstance(value, list) and any(isinstance(item, BaseModel) for item in value):
        return [given_keys(item) for item in value]
    return value


def with_key(keys: Mapping[str, Any], dotted: str, value: Any) -> dict[str, Any]:
    """A copy of `keys` with one dotted key set."""
    name, _, rest = dotted.partition(".")
    if not rest:
        return {**keys, name: value}
    section = given_keys(keys.get(name))
    if not isinstance(section, Mapping):
        section = {"source": section} if name == "data" and section is not None else {}
    return {**keys, name: with_key(section, rest, value)}


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` words from a command line. A value is YAML."""
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals):
            raise InputError(f"{word!r} is not an override. Write KEY=VALUE, such as train.max_steps=10.")
        overrides[key] = _override_value(key, text)
    return overrides


def _override_value(key: str, text: str) -> Any:
    # Format strings such as `{title} {body}` or `Q: {q}` are text, though YAML reads them as mappings.
    try:
        value = parse_yaml(text, f"the value of {key}")
    except InputError:
        return text
    if isinstance(value, dict) and not (text.lstrip().startswith("{") and (":" in text or not value)):
        return text
    return text if isinstance(value, str) and text[:1] not in "'\"" else value


def load_recipe(source: RecipeLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A validated Recipe from a Recipe, a dict or the path of a YAML file."""
    if isinstance(source, str | os.PathLike):
        keys = read_keys(Path(source).expanduser())
    elif isinstance(source, Recipe | Mapping):
        keys = dict(given_keys(source))
    else:
        raise InputError(f"A recipe is a Recipe, a dict or a path, not a {type(source).__name__}.")
    return Recipe(**{str(key): value for key, value in with_overrides(keys, overrides or {}).items()})


def with_overrides(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's keys, from ours, LLaMA-Factory's or Axolotl's. Theirs take overrides in either spelling."""
    if llamafactory.is_llamafactory(keys) or axolotl.is_axolotl(keys):
        translate = llamafactory.translate if llamafactory.is_llamafactory(keys) else axolotl.translate
        keys, overrides = {}, translate({str(key): value for key, value in {**keys, **overrides}.items()})
    for dotted, value in overrides.items():
        keys = with_key(keys, dotted, value)
    return dict(keys)


def dump_yaml(keys: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(dict(keys), text)
    return text.getvalue()
