"""The panel: a form that starts a run and shows it."""

import threading
import uuid
import weakref
from html import escape
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython import get_ipython
from IPython.display import display

from nbfinetune.api.finetune import finetune
from nbfinetune.api.preview import preview
from nbfinetune.api.run import Run
from nbfinetune.errors import InputError, NbfinetuneError
from nbfinetune.notebook.assets import one_module, static_text
from nbfinetune.notebook.choices import data_files
from nbfinetune.notebook.form import Form
from nbfinetune.notebook.still import placeholder_bundle
from nbfinetune.notebook.view import LiveView, view_of
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.load import RecipeLike, load_recipe

_forms: weakref.WeakSet[Form] = weakref.WeakSet()


class _Cell(anywidget.AnyWidget):
    """Text with a Copy button. It also brings the panel's style sheet to the page."""

    _esm = one_module("cell.js")
    _css = static_text("chart.css") + static_text("panel.css")
    text = traitlets.Unicode().tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)


def _box(css_class: str, *children: widgets.Widget) -> widgets.Box:
    return widgets.Box(children, _dom_classes=css_class.split())


def _problem(error: Exception) -> str:
    text = str(error) if isinstance(error, NbfinetuneError) else f"{type(error).__name__}: {error}"
    return f'<pre class="nbf-error" role="alert">{escape(text)}</pre>'


def _offer_new_data(result: Any) -> None:
    files = data_files()
    for form in list(_forms):
        form.offer_data(files)


class Panel(widgets.VBox):
    """A form for a recipe, with Start and Stop, the run's live view, and the equivalent `%%finetune` cell.

    `recipe` fills the form in: a Recipe, a YAML file, or a dict with any of a recipe's keys.
    """

    def __init__(self, recipe: RecipeLike | None = None) -> None:
        shell = get_ipython()
        self._form = form = Form(recipe, shell.user_ns if shell else {})
        self._run: Run | None = None
        self._view: LiveView | None = None
        self._cell = _Cell(text=form.cell(), key=uuid.uuid4().hex)
        self._start = widgets.Button(description="Start", button_style="primary", icon="play")
        self._stop = widgets.Button(description="Stop", icon="stop", disabled=True)
        self._preview = widgets.Button(description="Preview data", icon="table")
        self._message = widgets.HTML()
        self._view_slot = widgets.VBox()
        settings = _box(
            "nbf nbf-panel",
            _box("nbf-fields nbf-long", form.model, form.data, form.name),
            _box("nbf-fields", form.method, form.rank, *form.where, *form.training),
            _box("nbf-buttons", self._start, self._stop, self._preview),
            self._message,
            self._cell,
        )
        super().__init__([settings, self._view_slot])
        form.on_change = self._show_cell
        self._start.on_click(self._on_start)
        self._stop.on_click(self._on_stop)
        self._preview.on_click(self._on_preview)
        if shell:
            _forms.add(form)
            shell.events.register("post_run_cell", _offer_new_data)  # a second time changes nothing

    @property
    def recipe(self) -> Recipe:
        """The form as it stands. Raises InputError if it is incomplete or wrong."""
        if not self._form.data.value.strip():
            raise InputError("Choose a dataset in the panel: a file, a hub id, or a $variable.")
        return load_recipe(self._form.resolved_keys())

    @property
    def run(self) -> Run | None:
        """The run that Start last started."""
        return self._run

    def _ipython_display_(self) -> None:
        if getattr(get_ipython(), "kernel", None) is None:
            print(self._cell.text)
            return
        display({**self._repr_mimebundle_(), "text/plain": ""}, raw=True)
        # Where a saved notebook keeps the run's picture; until there is a run, the recipe.
        display(placeholder_bundle(self._cell.text, self._cell.key), raw=True, display_id=self._cell.key)
        if self._view:
            self._view.draw_still_in(self._cell.key)

    def _show_cell(self) -> None:
        self._cell.text = self._form.cell()

    def _on_start(self, _: Any) -> None:
        if self._start.disabled:  # the second half of a double click
            return
        try:
            self._run = finetune(self.recipe, name=self._form.run_name())
        except Exception as error:  # raised from a click, it would reach only the browser's log
            self._message.value = _problem(error)
            return
        if self._view:
            self._view.unobserve(self._show_state, "state")
            self._view.release_still(self._cell.key)
        self._message.value = ""
        self._view = view_of(self._run)
        self._view.observe(self._show_state, "state")
        self._view.draw_still_in(self._cell.key)
        self._view_slot.children = [self._view]
        self._show_state()

    def _show_state(self, _: Any = None) -> None:
        going = self._view is not None and self._view.state in ("queued", "running")
        self._start.disabled, self._stop.disabled = going, not going

    def _on_stop(self, _: Any) -> None:
        self._stop.disabled = True
        if self._run:
            self._run.stop(wait=False)

    def _on_preview(self, _: Any) -> None:
        try:
            recipe = self.recipe
        except InputError as error:
            self._message.value = _problem(error)
            return
        self._preview.disabled = True
        self._message.value = '<p role="status">Reading and tokenising the first rows…</p>'
        threading.Thread(target=self._show_preview, args=[recipe], daemon=True).start()

    def _show_preview(self, recipe: Recipe) -> None:
        try:
            html = preview(recipe)._repr_html_()
            self._message.value = f"<details open><summary>Data preview</summary>{html}</details>"
        except Exception as error:
            self._message.value = _problem(error)
        finally:
            self._preview.disabled = False
