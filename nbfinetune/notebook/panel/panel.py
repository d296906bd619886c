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
from nbfinetune.notebook.controls import alert, box, make_widget, message_of, set_shown, shared_style
from nbfinetune.notebook.live.still import display_still, placeholder_bundle
from nbfinetune.notebook.live.view import LiveView, view_of
from nbfinetune.notebook.panel.choices import data_files
from nbfinetune.notebook.panel.estimate import EstimateBox
from nbfinetune.notebook.panel.field import place_errors
from nbfinetune.notebook.panel.form import Form
from nbfinetune.notebook.panel.pickers import DataPicker, ModelPicker, ask_about_columns
from nbfinetune.notebook.panel.saved import SavedState
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import RecipeLike, load_recipe
from nbfinetune.runs.folder import check_name
from nbfinetune.shell import current_shell, in_kernel

_panels: weakref.WeakSet["Panel"] = weakref.WeakSet()
_RUN_AGAIN = "The panel's settings. Run this cell to show the panel again."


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


def _after_cell(result: Any) -> None:
    files = data_files()
    for panel in list(_panels):
        panel._see_new_data(files)


class _Collapsible:
    """A button, and the part of the form that it shows. An Accordion cannot be opened by keyboard."""

    def __init__(self, label: str, *children: widgets.Widget) -> None:
        self.button = make_widget(widgets.ToggleButton, description=label, icon="caret-right")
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
        self._saved = SavedState(form)
        self._saved.restore_form()
        self._run: Run | Sweep | None = None
        self._view: LiveView | None = None
        self._cell = _Cell(key=uuid.uuid4().hex, **shared_style(_Cell))
        self._run_key, self._is_displayed = f"{self._cell.key}-run", False
        self._draft: dict[str, str] | None = None  # what has been typed under Edit, and not applied
        self._tokenised_by = form.tokenised_by()
        self._previewed: dict[str, Any] | None = None
        self._previewing: str | None = None
        self._guard = threading.RLock()
        self._start = make_widget(widgets.Button, description="Start", button_style="primary", icon="play")
        self._preview = make_widget(widgets.Button, description="Preview data", icon="table")
        self._message, self._examples = make_widget(widgets.HTML), make_widget(widgets.HTML)
        self._estimate = EstimateBox(form.take_changes, self._show_errors)
        self._view_slot = make_widget(widgets.VBox, _dom_classes=["nbf-started"])
        reset = make_widget(
            widgets.Button, description="Reset", tooltip="Go back to what the cell's code gives."
        )
        self._restored = box(
            "nbf-buttons nbf-restored", make_widget(widgets.HTML, value="As you left it."), reset
        )
        set_shown(self._restored, form.cell() != self._saved.first_cell)
        self._data_picker = DataPicker(form)
        more = box("nbf-fields nbf-long", *form.boxes(form.samples, form.sweep))
        self._folds = [
            _Collapsible("Models", ModelPicker(form.model).box),
            _Collapsible("Data and columns", self._data_picker.box),
            _Collapsible("Advanced", box("nbf-fields", *form.boxes(*form.advanced)), more),
        ]
        what = form.task, form.loss, form.method, form.rank
        where = form.profile, form.nodes, form.gpus, form.processes
        settings = box(
            "nbf nbf-panel",
            self._restored,
            box("nbf-fields nbf-long", *form.boxes(form.model, form.data, form.name, form.register_as)),
            box("nbf-fields", *form.boxes(*what, *where, *form.training, *form.sampling)),
            box("nbf-fields nbf-long", *form.boxes(form.reward, form.teacher, form.tools, form.environment)),
            box("nbf-buttons nbf-folds", *(fold.button for fold in self._folds)),
            *(fold.body for fold in self._folds),
            self._estimate.box,
            box("nbf-buttons", self._start, self._preview),
            self._message,
            self._examples,
            self._cell,
        )
        super().__init__([settings, self._view_slot], _dom_classes=["nbf-saved-below"])
        form.on_change = self._on_change
        self._start.on_click(self._on_start)
        self._preview.on_click(self._on_preview)
        reset.on_click(self._on_reset)
        self._cell.on_msg(self._on_edit)
        self._folds[1].button.observe(lambda change: self._data_picker.watch(change.new), "value")
        if shell:
            _panels.add(self)
            shell.events.register("post_run_cell", _after_cell)  # a second time changes nothing
        if run := self._saved.last_run():
            shell.user_ns.setdefault(form.variable, run)
            self._show_run(run)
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
        # What a saved notebook keeps: the settings, and the run's picture.
        self._is_displayed = True
        self._save(update=False)
        display_still(placeholder_bundle("", self._run_key), self._run_key)
        if self._view:
            self._view.draw_still_in(self._run_key)

    def _save(self, update: bool = True) -> None:
        with self._guard:  # or a preview's thread could send an older state after this one
            if not self._is_displayed:
                return
            key, kept = self._cell.key, self._saved.metadata(self._view.subject if self._view else None)
            bundle = placeholder_bundle(f"{_RUN_AGAIN}\n\n{self._cell.text}", key)
            display_still(bundle, key, update, panel=kept, cell_id=self._saved.cell_id)

    def _show_errors(self, problems: str, reveal: bool = False) -> None:
        self._message.value = alert(place_errors(self._form.fields, problems))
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

    def _see_new_data(self, files: list[str]) -> None:
        self._form.offer_data(files)
        if self._form.tokenised_by() != self._tokenised_by:  # a cell has set one of the form's variables
            self._data_picker.read_again()
            self._on_change()

    def _on_change(self) -> None:
        with self._guard:
            text, recipe = self._form.cell(secrets=False), None
            with self._cell.hold_sync():
                self._cell.text, self._cell.is_masked = text, text != self._form.cell()
            self._save()
            if self._tokenised_by != (now := self._form.tokenised_by()):
                self._tokenised_by = now
                self._show_preview("", None)
            try:
                if self._form.data.value.strip():
                    recipe = self._checked()
                else:  # nobody is scolded for a form that they have not filled in yet
                    load_recipe(self._form.resolved_keys(), {"data.source": "to come"})
                self._show_errors("")
            except InputError as error:
                self._show_errors(str(error), reveal=True)
            if in_kernel():
                self._estimate.ask(recipe, self._previewed)

    def _on_reset(self, _: Any) -> None:
        self._form.take_cell(self._saved.first_cell)
        set_shown(self._restored, False)

    def _on_edit(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if "draft" not in message:
            return self._cell.send({"whole": self._form.cell()})
        self._draft = message["draft"]
        if message.get("apply"):
            self._apply_draft()

    def _apply_draft(self) -> bool:
        """Returns whether the form now is all that the page shows."""
        try:
            if self._draft:
                self._form.take_cell(self._draft["cell"], self._draft["from"])
                self._draft = None
                self._cell.send({"applied": self._form.cell()})
        except Exception as error:
            self._cell.send({"problem": message_of(error)})
        return not self._draft

    def _on_start(self, _: Any) -> None:
        if self._start.disabled or not self._apply_draft():  # disabled in the second half of a double click
            return
        try:
            self._check_columns(recipe := self._checked())
            started = finetune(recipe, name=self._form.run_name())
        except Exception as error:  # raised from a click, it would reach only the browser's log
            return self._show_errors(message_of(error), reveal=True)
        if shell := current_shell():
            shell.user_ns[self._form.variable] = started
        self._show_errors("")
        self._show_run(started)
        self._cell.send({"started": True})

    def _check_columns(self, recipe: Recipe) -> None:
        """Before there is a run to fail, since the fields that mend them are here."""
        first = recipes_of(recipe)[0]
        if self._previewed or first.compute.host:  # another host may have the data, or the way to the hub
            return
        self._message.value = '<p role="status">Checking the data…</p>'
        try:
            ask_about_columns("check_columns", first)
        finally:
            self._message.value = ""

    def _show_run(self, run: Run | Sweep) -> None:
        if self._view:
            self._view.unobserve(self._show_state, "state")
            self._view.release_still(self._run_key)
        self._run, self._view = run, view_of(run)
        self._view.observe(self._show_state, "state")
        self._view.draw_still_in(self._run_key)
        self._view_slot.children = [self._view]
        self._show_state()
        self._save()

    def _show_state(self, _: Any = None) -> None:
        going = self._view is not None and self._view.state in ("queued", "running")
        self._start.disabled = going

    def _on_preview(self, _: Any) -> None:
        if not self._apply_draft():
            return
        try:
            recipe = self._checked()
        except InputError as error:
            return self._show_errors(str(error), reveal=True)
        self._examples.value = '<p role="status">Reading and tokenising the rows…</p>'
        if self._previewing != self._tokenised_by:
            self._previewing = self._tokenised_by
            threading.Thread(target=self._make_preview, args=[recipe, self._previewing], daemon=True).start()

    def _make_preview(self, recipe: Recipe, tokenised_by: str) -> None:
        try:
            found, problem = preview(recipes_of(recipe)[0]), ""
        except Exception as error:
            found, problem = None, message_of(error)
        with self._guard:
            if self._previewing == tokenised_by:
                self._previewing = None
            if tokenised_by != self._tokenised_by:  # it is of data that the form no longer names
                return
            self._show_preview(found._repr_html_() if found else "", vars(found) if found else None)
            self._on_change()
            if problem:
                self._show_errors(problem, reveal=True)

    def _show_preview(self, html: str, facts: dict[str, Any] | None) -> None:
        self._examples.value = html and f"<details open><summary>Data preview</summary>{html}</details>"
        self._previewed = facts
