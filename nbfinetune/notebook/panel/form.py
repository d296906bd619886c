"""The panel's fields. They write into one dict of recipe keys, so keys that have no field are kept."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets

from nbfinetune.errors import InputError
from nbfinetune.notebook.controls import make_widget, set_shown
from nbfinetune.notebook.panel.choices import (
    MODELS,
    data_files,
    data_variables,
    default_model,
    function_variables,
)
from nbfinetune.notebook.panel.field import Field, functions, lines
from nbfinetune.notebook.panel.keys import (
    SHORT_FORMS,
    is_cell,
    long_forms,
    read_cell,
    starting_keys,
    value_at,
    with_edits,
    with_secrets,
    without_key,
    without_secrets,
)
from nbfinetune.notebook.values import with_names, with_values
from nbfinetune.plan.hardware.placement import driver_trouble, visible_gpus
from nbfinetune.plan.profiles import profiles, read_profile
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import (
    RecipeLike,
    dump_yaml,
    with_key,
)
from nbfinetune.recipe.tasks import OBJECTIVE_KEYS, OBJECTIVES, TASKS

_METHODS = ["LoRA", "QLoRA (4-bit)", "Full fine-tune"]
_LORA, _QLORA, _FULL = _METHODS
_TASKS = {"automatic": "", **{task.title: name for name, task in TASKS.items()}}
_LOSSES = {
    OBJECTIVES[name].title: name if place else ""
    for task in TASKS.values()
    for place, name in enumerate(task.objectives)
    if len(task.objectives) > 1
}
_TRAINING = {
    "train.num_train_epochs": "Epochs",
    "train.max_steps": "Steps",
    "train.learning_rate": "Learning rate",
    "data.eval": "Eval data",
}
_ROLLOUTS = {"train.num_generations": "Group size", "train.max_completion_length": "Completion tokens"}
_ADVANCED = {
    "train.per_device_train_batch_size": "Batch size",
    "train.gradient_accumulation_steps": "Accumulation",
    "train.max_length": "Max tokens",
    "train.packing": "Packing",
    "train.lr_scheduler_type": "Schedule",
    "train.warmup_ratio": "Warm-up share",
    "train.optim": "Optimizer",
    "train.weight_decay": "Weight decay",
    "lora.lora_alpha": "LoRA alpha",
    "lora.lora_dropout": "LoRA dropout",
    "lora.target_modules": "LoRA layers",
    "train.eval_steps": "Eval every",
    "train.save_steps": "Save every",
    "train.seed": "Seed",
    "engine": "Engine",
    "compute.strategy": "Strategy",
    "compute.max_memory": "Memory cap",
}
_ROLES = ("prompt", "completion", "system", "messages", "text", "label", "chosen", "rejected", "image")
_LEFT_OUT = {"train.max_steps": "by epochs", "data.eval": "automatic", "lora.target_modules": "all-linear"}
_LEFT_OUT |= {"lora.lora_alpha": "the rank", "compute.max_memory": "none"}
_TOKENISED_BY = (
    "data",
    "model",
    "revision",
    "task",
    "chat_template",
    "special_tokens",
    *("reward", "tools", "environment_factory"),
    "sweep",
    "train.max_length",
    "train.seed",
    *(f"train.{key}" for key in OBJECTIVE_KEYS),  # the preview's notes speak of them
)


class Form:
    def __init__(self, recipe: RecipeLike | None, namespace: Mapping[str, Any]) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.fields: dict[str, Field] = {}
        self._namespace = namespace
        self._unnamed: dict[str, Any] = {}
        self._keys: dict[str, Any] = {}
        self.variable, self._waits, self._filling = "run", False, False

        # The default is a placeholder, as browsers offer only the options that contain the field's text.
        self.model = self._add("model", "Base model", str, options=list(MODELS), placeholder=default_model())
        self.data = self._add("data.source", "Dataset", str, placeholder="File, hub id or $variable")
        self.name = self._own(
            "name", make_widget(widgets.Text, description="Run name", placeholder="automatic")
        )
        self.method = self._own(
            "method", make_widget(widgets.Dropdown, description="Method", options=_METHODS)
        )
        self.task = self._add_choice("task", "Task", _TASKS)
        self.loss = self._add_choice("train.loss_type", "Preference loss", _LOSSES)
        self.reward = self._add("reward", "Reward", functions, placeholder="$function, or several")
        self.tools = self._add("tools", "Tools", functions, placeholder="none")
        self.environment = self._add("environment_factory", "Environment", str, placeholder="none")
        self.teacher = self._add("teacher", "Teacher", str, options=list(MODELS), placeholder="none")
        self.sampling = [self._add(key, label) for key, label in _ROLLOUTS.items()]
        self.rollouts = [self.reward, self.tools, self.environment, self.teacher, *self.sampling]
        self.rank = self._add("lora.r", "LoRA rank")
        self.profile = self._own("compute.profile", make_widget(widgets.Dropdown, description="Run on"))
        self.nodes = self._add("compute.nodes", "Nodes")
        self.gpus = self._own("compute.gpus", make_widget(widgets.Dropdown, description="GPUs"))
        self.processes = self._add("compute.processes", "CPU ranks", placeholder="1")
        self.training = [self._add(key, label) for key, label in _TRAINING.items()]
        self.advanced = [self._add(key, label) for key, label in _ADVANCED.items()]
        self.columns = [
            self._add(f"data.columns.{role}", f"{role.title()} column", str, placeholder="")
            for role in _ROLES
        ]
        self.all_columns = self._own("data.columns", make_widget(widgets.Box))
        self.split = self._add("data.split", "Split", str, placeholder="train")
        self.samples = self._add("samples.prompts", "Sample prompts", lines, placeholder="One on each line")
        # Not at each key, since it is rewritten: see `_choose_sweep`.
        self.fields["sweep"] = Field.of(
            "sweep", "Sweep", placeholder="{lora.r: [8, 16]}", continuous_update=False
        )
        self.sweep = self.fields["sweep"].control
        self.register_as = self._add("register_as", "Register as", str, placeholder="not registered")

        self.profile.observe(lambda change: self._choose_profile(change.new), "value")
        self.task.observe(lambda _: self._choose_task(), "value")
        self.sweep.observe(lambda _: self._choose_sweep(), "value")
        self.gpus.observe(lambda change: self._set("compute.gpus", change.new), "value")
        for widget in (self.name, self.method):
            widget.observe(lambda _: self._changed(), "value")
        self.offer_data(data_files())
        if is_cell(recipe):
            self.given = read_cell(str(recipe))["keys"]
            self.take_cell(str(recipe))
        else:
            self.given = with_names(starting_keys(recipe), namespace, self._unnamed)
            self.fill(self.given)

    def take_cell(self, cell: str, edited_from: str | None = None) -> None:
        """Replaces the form with a cell; or changes in it only what was edited in an earlier one."""
        read = read_cell(cell)
        if edited_from is not None:
            read = with_edits(read_cell(self.cell()), read_cell(edited_from), read)
        self.variable, self._waits, self.name.value = read["variable"], read["wait"], read["name"] or ""
        self.fill(read["keys"])

    def take_changes(self, changes: Mapping[str, Any]) -> None:
        keys = self.keys()
        for key, value in changes.items():
            keys = without_key(keys, key) if value is None or key == "lora" else with_key(keys, key, value)
        self.fill(keys)

    def fill(self, keys: dict[str, Any]) -> None:
        """The controls show the keys, and write none back: their text can be poorer than a value."""
        self._keys, self._filling = long_forms(keys), True
        try:
            chosen = self._get("compute.profile")
            self.profile.options = {"This machine": ""} | {n: n for n in [*profiles(), chosen] if n}
            self.profile.value = chosen or ""
            self.method.value = self._given_method()
            for field in self.fields.values():
                if field.key:
                    field.show(value_at(without_secrets(self._keys), field.key))
            self._offer_gpus(self._get("compute.gpus"))
        finally:
            self._filling = False
        self._changed()

    def boxes(self, *controls: Any) -> list[widgets.Box]:
        return [
            field.box for control in controls for field in self.fields.values() if field.control is control
        ]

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
            # With a broken driver the CPU is no choice of ours: Start says what is wrong.
            asked = 1 if (len(counts) > 1 or driver_trouble()) and self._compute("processes") is None else 0
        if asked not in counts.values():
            counts[str(asked)] = asked
        self.gpus.options = counts
        self.gpus.value = asked
        self.nodes.placeholder = str(self._compute("nodes") or 1)
        self._keys = with_key(self._keys, "compute.gpus", asked)

    def _choose_profile(self, name: str | None) -> None:
        if self._filling:
            return
        self._keys = without_key(self._keys, "compute.gpus")
        self.nodes.value = ""
        self._set("compute.profile", name)
        self._offer_gpus(None)
        self._changed()

    def _choose_task(self) -> None:
        if not self._filling and not self._has_losses():
            self.loss.value = ""
        if not self._filling and self.task.value and not TASKS[self.task.value].on_policy:
            for control in self.rollouts:
                control.value = ""

    def _has_losses(self) -> bool:
        return bool(self.task.value) and len(TASKS[self.task.value].objectives) > 1

    def _choose_sweep(self) -> None:
        """A notebook may save a field's text, so values of `env` and `setup` do not stay in it."""
        if self._filling:
            return
        field = self.fields["sweep"]
        sweep = with_secrets({"sweep": field.value}, {"sweep": self._get("sweep")})["sweep"]
        self._set("sweep", sweep)
        if (shown := without_secrets({"sweep": sweep})["sweep"]) != field.value:
            field.show(shown)

    def _get(self, dotted: str) -> Any:
        return value_at(self._keys, dotted)

    def _given_method(self) -> str:
        return _FULL if self._get("lora") is False else _QLORA if self._get("load_in_4bit") else _LORA

    def _add(self, key: str, label: str, *read: Callable[[str], Any], **traits: Any) -> Any:
        traits |= {"placeholder": _LEFT_OUT[key]} if key in _LEFT_OUT else {}
        return self._connect(Field.of(key, label, *read, **traits))

    def _add_choice(self, key: str, label: str, options: dict[str, str]) -> Any:
        traits = {"description": label, "tooltip": key, "options": options, "value": ""}
        return self._connect(Field(make_widget(widgets.Dropdown, **traits), key))

    def _connect(self, field: Field) -> Any:
        self.fields[field.key] = field
        field.control.observe(lambda _: self._set(field.key, field.value), "value")
        return field.control

    def _own(self, name: str, control: Any) -> Any:
        """A control that is no plain key."""
        self.fields[name] = Field(control)
        return control

    def _set(self, key: str, value: Any) -> None:
        if not self._filling:
            self._keys = (
                without_key(self._keys, key) if value in (None, "") else with_key(self._keys, key, value)
            )
            self._changed()

    def _changed(self) -> None:
        if self._filling:
            return
        for key, field in self.fields.items():
            field.control.disabled = key.startswith("lora.") and self.method.value == _FULL
        self.processes.disabled = self.gpus.value != 0
        set_shown(self.fields["train.loss_type"].box, self._has_losses() or bool(self.loss.value))
        on_policy = bool(self.task.value and TASKS[self.task.value].on_policy) or any(
            c.value for c in self.rollouts
        )
        for field_box in self.boxes(*self.rollouts):
            set_shown(field_box, on_policy)
        # With no profile to choose from, a laptop's user is spared the fields of a cluster.
        has_cluster = len(self.profile.options) > 1 or self._get("compute.slurm") is not None
        for field_box in self.boxes(self.profile, self.nodes):
            set_shown(field_box, has_cluster)
        self.on_change()

    def offer_data(self, files: list[str]) -> None:
        self.data.options = [*data_variables(self._namespace), *files]
        self.reward.options = self.tools.options = function_variables(self._namespace)
        self.environment.options = function_variables(self._namespace, type)

    def keys(self) -> dict[str, Any]:
        """As a cell would have them, with `$name` for notebook values. A disabled field is left out."""
        keys = {"model": self.model.placeholder, **without_key(self._keys, "load_in_4bit")}
        if self.method.value == _QLORA:
            keys["load_in_4bit"] = True
        if self.method.value == _FULL:
            keys["lora"] = False
        elif keys.get("lora") is False:
            del keys["lora"]
        if self.processes.disabled:
            keys = without_key(keys, "compute.processes")
        for key, alone in SHORT_FORMS.items():
            if section := keys.pop(key, None):
                keys[key] = section[alone] if list(section) == [alone] else section
        order = {key: place for place, key in enumerate(Recipe.model_fields)}
        return dict(sorted(keys.items(), key=lambda item: order.get(item[0], len(order))))

    def resolved_keys(self) -> dict[str, Any]:
        return with_values(self.keys(), {**self._unnamed, **self._namespace})

    def run_name(self) -> str | None:
        return self.name.value.strip() or None

    def tokenised_by(self) -> str:
        """What a preview depends on. A notebook's value counts by its identity."""
        text = repr([self._get(key) for key in _TOKENISED_BY])
        return text + repr([id(self._namespace.get(name)) for name in re.findall(r"\$(\w+)", text)])

    def cell(self, secrets: bool = True) -> str:
        option = f" --name {shlex.quote(name)}" if (name := self.run_name()) else ""
        keys = self.keys() if secrets else without_secrets(self.keys())
        return f"%%finetune {self.variable}{option}{' --wait' * self._waits}\n{dump_yaml(keys)}"
