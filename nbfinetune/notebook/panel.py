"""The panel: a form that starts a run and shows it."""

import threading
import uuid
import weakref
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython.display import display

from nbfinetune.api.finetune import finetune, recipes_of
from nbfinetune.api.preview import preview
from nbfinetune.api.run import Run
from nbfinetune.api.sweep import Sweep
from nbfinetune.errors import InputError
from nbfinetune.notebook.assets import one_module, static_text
from nbfinetune.notebook.choices import data_files
from nbfinetune.notebook.forecast import Forecast
from nbfinetune.notebook.form import Form
from nbfinetune.notebook.parts import alert, box, looks, message_of, part, set_shown
from nbfinetune.notebook.pickers import DataPicker, ModelPicker
from nbfinetune.notebook.still import placeholder_bundle
from nbfinetune.notebook.view import LiveView, view_of
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import RecipeLike, dump_yaml, load_recipe
from nbfinetune.runs.folder import check_name
from nbfinetune.secrets import masked
from nbfinetune.shell import current_shell, in_kernel

_forms: weakref.WeakSet[Form] = weakref.WeakSet()


class _Cell(anywidget.AnyWidget):
    """The form as a cell. It also brings the panel's style sheet to the page."""

    _esm = one_module("cell.js")
    _css = static_text("chart.css") + static_text("panel.css")
    text = traitlets.Unicode().tag(sync=True)
    """With no value of `env` or `setup`, as a notebook may save it. The page gets those by a message."""
    is_masked = traitlets.Bool().tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)


def _holds(parent: widgets.Widget, child: widgets.Widget) -> bool:
    return parent is child or any(_holds(inner, child) for inner in getattr(parent, "children", ()))


def _offer_new_data(result: Any) -> None:
    files = data_files()
    for form in list(_forms):
        form.offer_data(files)


class _Fold:
    """A button, and the part of the form that it shows. An Accordion cannot be opened by keyboard."""

    def __init__(self, label: str, *children: widgets.Widget) -> None:
        self.button = part(widgets.ToggleButton, description=label, icon="caret-right")
        self.body = box("nbf-fold", *children)
        set_shown(self.body, False)
        self.button.observe(self._toggle, "value")

    def _toggle(self, change: Any) -> None:
        set_shown(self.body, change.new)
        self.button.icon = "caret-down" if change.new else "caret-right"


class Panel(widgets.VBox):
    """A form for a recipe, with whether it fits, the run's live view, and the equivalent `%%finetune` cell.

    `recipe` fills the form in: a Recipe, a YAML file, a cell's text, or a dict with any of a recipe's keys.
    """

    def __init__(self, recipe: RecipeLike | None = None) -> None:
        shell = current_shell()
        self._form = form = Form(recipe, shell.user_ns if shell else {})
        self._run: Run | Sweep | None = None
        self._view: LiveView | None = None
        self._cell = _Cell(key=uuid.uuid4().hex, **looks(_Cell))
        self._start = part(widgets.Button, description="Start", button_style="primary", icon="play")
        self._preview = part(widgets.Button, description="Preview data", icon="table")
        self._message, self._examples = part(widgets.HTML), part(widgets.HTML)
        self._forecast = Forecast(form.take_changes, self._complain)
        self._view_slot = part(widgets.VBox)
        self._data_picker = DataPicker(form)
        more = box("nbf-fields nbf-long", *form.boxes(form.samples, form.sweep))
        self._folds = [
            _Fold("Models", ModelPicker(form.model).box),
            _Fold("Data and columns", self._data_picker.box),
            _Fold("Advanced", box("nbf-fields", *form.boxes(*form.advanced)), more),
        ]
        where = form.profile, form.nodes, form.gpus, form.processes
        settings = box(
            "nbf nbf-panel",
            box("nbf-fields nbf-long", *form.boxes(form.model, form.data, form.name, form.register_as)),
            box("nbf-fields", *form.boxes(form.method, form.rank, *where, *form.training)),
            box("nbf-buttons nbf-folds", *(fold.button for fold in self._folds)),
            *(fold.body for fold in self._folds),
            self._forecast.box,
            box("nbf-buttons", self._start, self._preview),
            self._message,
            self._examples,
            self._cell,
        )
        super().__init__([settings, self._view_slot])
        form.on_change = self._on_change
        self._start.on_click(self._on_start)
        self._preview.on_click(self._on_preview)
        self._cell.on_msg(self._on_edit)
        self._folds[1].button.observe(lambda change: self._data_picker.watch(change.new), "value")
        if shell:
            _forms.add(form)
            shell.events.register("post_run_cell", _offer_new_data)  # a second time changes nothing
        self._on_change()

    @property
    def recipe(self) -> Recipe:
        """The form as it stands. Raises InputError if it is incomplete or wrong."""
        if not self._form.data.value.strip():
            raise InputError("data: Choose a dataset in the panel: a file, a hub id, or a $variable.")
        return load_recipe(self._form.resolved_keys())

    @property
    def run(self) -> Run | Sweep | None:
        """The run, or the sweep, that Start last started."""
        return self._run

    def _ipython_display_(self) -> None:
        if not in_kernel():
            print(self._cell.text)
            return
        display({**self._repr_mimebundle_(), "text/plain": ""}, raw=True)
        # Where a saved notebook keeps the run's picture; until there is a run, the recipe.
        display(placeholder_bundle(self._cell.text, self._cell.key), raw=True, display_id=self._cell.key)
        if self._view:
            self._view.draw_still_in(self._cell.key)

    def _complain(self, problems: str, reveal: bool = False) -> None:
        self._message.value = alert(self._form.complain(problems))
        for fold in self._folds if reveal else []:
            if any(field.error and _holds(fold.body, field.box) for field in self._form.fields.values()):
                fold.button.value = True

    def _checked(self) -> Recipe:
        try:
            check_name(self._form.run_name() or "automatic")
        except InputError as error:
            raise InputError(f"name: {error}") from None
        recipes_of(recipe := self.recipe)
        return recipe

    def _on_change(self) -> None:
        whole, recipe = self._form.cell(), None
        text = whole.partition("\n")[0] + "\n" + dump_yaml(masked(self._form.keys(), in_cell=True))
        with self._cell.hold_sync():
            self._cell.text, self._cell.is_masked = text, text != whole
        try:
            if self._form.data.value.strip():
                recipe = self._checked()
            else:  # nobody is scolded for a form that they have not filled in yet
                load_recipe(self._form.resolved_keys(), {"data.source": "to come"})
            self._complain("")
        except InputError as error:
            self._complain(str(error), reveal=True)
        if in_kernel():
            self._forecast.ask(recipe)

    def _on_edit(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if "cell" not in message:
            return self._cell.send({"whole": self._form.cell()})
        try:
            self._form.take_cell(message["cell"])
            self._cell.send({})
        except Exception as error:
            self._cell.send({"problem": message_of(error)})

    def _on_start(self, _: Any) -> None:
        if self._start.disabled:  # the second half of a double click
            return
        try:
            self._run = started = finetune(self._checked(), name=self._form.run_name())
        except Exception as error:  # raised from a click, it would reach only the browser's log
            return self._complain(message_of(error), reveal=True)
        if self._view:
            self._view.unobserve(self._show_state, "state")
            self._view.release_still(self._cell.key)
        self._complain("")
        self._view = view_of(started)
        self._view.observe(self._show_state, "state")
        self._view.draw_still_in(self._cell.key)
        self._view_slot.children = [self._view]
        self._show_state()

    def _show_state(self, _: Any = None) -> None:
        going = self._view is not None and self._view.state in ("queued", "running")
        self._start.disabled = going

    def _on_preview(self, _: Any) -> None:
        try:
            recipe = self._checked()
        except InputError as error:
            return self._complain(str(error), reveal=True)
        self._preview.disabled = True
        self._examples.value = '<p role="status">Reading and tokenising the rows…</p>'
        threading.Thread(target=self._show_preview, args=[recipe], daemon=True).start()

    def _show_preview(self, recipe: Recipe) -> None:
        try:
            found = preview(recipes_of(recipe)[0])
            self._examples.value = (
                f"<details open><summary>Data preview</summary>{found._repr_html_()}</details>"
            )
            self._forecast.learn(recipe, found.to_dict())
        except Exception as error:
            self._examples.value = ""
            self._complain(message_of(error), reveal=True)
        finally:
            self._preview.disabled = False
