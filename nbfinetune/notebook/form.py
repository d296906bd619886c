"""The panel's fields. They write into one dict of recipe keys, so keys that have no field are kept."""

import json
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from nbfinetune.errors import InputError
from nbfinetune.notebook.choices import MODELS, data_files, data_variables, default_model
from nbfinetune.notebook.values import with_names, with_values
from nbfinetune.plan.hardware import visible_gpus
from nbfinetune.plan.profiles import profiles, read_profile
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import (
    RecipeLike,
    dump_yaml,
    given_keys,
    parse_yaml,
    read_keys,
    with_key,
    with_overrides,
)
from nbfinetune.recipe.messages import all_keys

_METHODS = ["LoRA", "QLoRA (4-bit)", "Full fine-tune"]
_LORA, _QLORA, _FULL = _METHODS
_TRAINING = {
    "train.num_train_epochs": "Epochs",
    "train.max_steps": "Steps",
    "train.learning_rate": "Learning rate",
    "train.per_device_train_batch_size": "Batch size",
    "train.gradient_accumulation_steps": "Accumulation",
    "train.max_length": "Max tokens",
    "data.eval": "Eval data",
}
_LEFT_OUT = {"train.max_steps": "by epochs", "compute.processes": "1", "data.eval": "none"}


def _without(keys: Mapping[str, Any], dotted: str) -> dict[str, Any]:
    name, _, rest = dotted.partition(".")
    if rest and not isinstance(keys.get(name), Mapping):
        return dict(keys)
    inner = _without(keys[name], rest) if rest else None
    return {**keys, name: inner} if inner else {key: value for key, value in keys.items() if key != name}


def _typed(text: str) -> Any:
    """What YAML makes of a field's text. Anything odd stays text, for the recipe to refuse by its key."""
    try:
        return parse_yaml(text)
    except InputError:
        return text


def _starting_keys(recipe: RecipeLike | None) -> dict[str, Any]:
    if isinstance(recipe, str | os.PathLike):
        keys = with_overrides(read_keys(Path(recipe).expanduser()), {})
    elif isinstance(recipe, Recipe | Mapping | None):
        keys = {key: given_keys(value) for key, value in given_keys(recipe or {}).items()}
    else:
        raise InputError(f"A Panel starts from a Recipe, a dict or a path, not a {type(recipe).__name__}.")
    if "data" in keys and type(keys["data"]) is not dict:
        keys["data"] = {"source": keys["data"]}
    return keys


class Form:
    def __init__(self, recipe: RecipeLike | None, namespace: Mapping[str, Any]) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._namespace = namespace
        self._unnamed: dict[str, Any] = {}
        self._help = dict(all_keys(Recipe))
        self._keys: dict[str, Any] = with_names(_starting_keys(recipe), namespace, self._unnamed)

        # The default is a placeholder, as browsers offer only the options that contain the field's text.
        self.model = self._field("model", "Base model", str, options=MODELS, placeholder=default_model())
        self.data = self._field("data.source", "Dataset", str, placeholder="File, hub id or $variable")
        self.name = widgets.Text(description="Run name", placeholder="automatic")
        self.method = widgets.Dropdown(description="Method", options=_METHODS, value=self._given_method())
        self.rank = self._field("lora.r", "LoRA rank")
        self.processes = self._field("compute.processes", "CPU ranks")
        self.training = [self._field(key, label) for key, label in _TRAINING.items()]

        self.nodes = self._field("compute.nodes", "Nodes")
        chosen = self._get("compute.profile")
        places = {"This machine": None} | {name: name for name in [*profiles(), chosen] if name}
        self.profile = widgets.Dropdown(description="Run on", options=places, value=chosen)
        self.gpus = widgets.Dropdown(description="GPUs")
        self._offer_gpus(self._get("compute.gpus"))
        # With no profile to choose from, a laptop's user is spared the fields of a cluster.
        cluster = [self.profile, self.nodes] if len(places) > 1 else []
        self.where = [*cluster, self.gpus, self.processes]

        self.profile.observe(lambda change: self._choose_profile(change.new), "value")
        self.gpus.observe(lambda change: self._set("compute.gpus", change.new), "value")
        for widget in (self.name, self.method):
            widget.observe(lambda _: self._changed(), "value")
        self.offer_data(data_files())
        self._changed()

    def _compute(self, key: str) -> Any:
        """The form's value of a `compute` key, or else the profile's."""
        if (own := self._get(f"compute.{key}")) is not None or not self.profile.value:
            return own
        try:
            return getattr(read_profile(self.profile.value), key)
        except InputError:
            return None  # Start says what is wrong with it

    def _offer_gpus(self, asked: Any) -> None:
        counts: dict[str, Any] = {"0 (CPU)": 0}
        if self._compute("slurm") is not None or self._compute("host"):
            counts |= {f"{n} per node": n for n in range(1, 9)}
        else:
            counts |= {
                f"{n} × {gpu.name.removeprefix('NVIDIA ')}": n for n, gpu in enumerate(visible_gpus(), 1)
            }
        asked = self._compute("gpus") if asked is None else asked
        if asked is None:
            asked = 1 if len(counts) > 1 and self._compute("processes") is None else 0
        if asked not in counts.values():
            counts[str(asked)] = asked
        self.gpus.options = counts
        self.gpus.value = asked
        self.nodes.placeholder = str(self._compute("nodes") or 1)
        self._keys = with_key(self._keys, "compute.gpus", asked)

    def _choose_profile(self, name: str | None) -> None:
        self._keys = _without(self._keys, "compute.gpus")
        self.nodes.value = ""
        self._set("compute.profile", name)
        self._offer_gpus(None)
        self._changed()

    def _get(self, dotted: str) -> Any:
        value: Any = self._keys
        for name in dotted.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        return value

    def _given_method(self) -> str:
        return _FULL if self._get("lora") is False else _QLORA if self._get("load_in_4bit") else _LORA

    def _field(self, key: str, label: str, read: Callable[[str], Any] = _typed, **traits: Any) -> Any:
        about, value = self._help[key], self._get(key)
        default = "automatic" if about.default is None else str(about.default).removesuffix(".0")
        widget = (widgets.Combobox if read is str else widgets.Text)(
            value="" if value is None else value if isinstance(value, str) else json.dumps(value),
            description=label,
            tooltip=f"{key}: {about.description}",
            **{"placeholder": _LEFT_OUT.get(key, default), **traits},
        )
        widget.observe(lambda change: self._set(key, read(change.new.strip())), "value")
        return widget

    def _set(self, key: str, value: Any) -> None:
        self._keys = _without(self._keys, key) if value in (None, "") else with_key(self._keys, key, value)
        self._changed()

    def _changed(self) -> None:
        self.rank.disabled = self.method.value == _FULL
        self.processes.disabled = self.gpus.value != 0
        self.on_change()

    def offer_data(self, files: list[str]) -> None:
        self.data.options = [*data_variables(self._namespace), *files]

    def keys(self) -> dict[str, Any]:
        """As a cell would have them, with `$name` for notebook values. A disabled field is left out."""
        keys = {"model": self.model.placeholder, **_without(self._keys, "load_in_4bit")}
        if self.method.value == _QLORA:
            keys["load_in_4bit"] = True
        if self.method.value == _FULL:
            keys["lora"] = False
        elif keys.get("lora") is False:
            del keys["lora"]
        if self.processes.disabled:
            keys = _without(keys, "compute.processes")
        if data := keys.pop("data", None):
            keys["data"] = data["source"] if list(data) == ["source"] else data
        order = {key: place for place, key in enumerate(Recipe.model_fields)}
        return dict(sorted(keys.items(), key=lambda item: order.get(item[0], len(order))))

    def resolved_keys(self) -> dict[str, Any]:
        return with_values(self.keys(), {**self._unnamed, **self._namespace})

    def run_name(self) -> str | None:
        return self.name.value.strip() or None

    def cell(self) -> str:
        option = f" --name {shlex.quote(name)}" if (name := self.run_name()) else ""
        return f"%%finetune run{option}\n{dump_yaml(self.keys())}"
