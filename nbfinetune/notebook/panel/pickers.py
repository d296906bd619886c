"""The folded parts of the panel in which a model and data are looked for."""

import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from nbfinetune.api.estimate import size_text
from nbfinetune.errors import InputError, NbfinetuneError
from nbfinetune.launch.child import call
from nbfinetune.notebook.assets import one_module
from nbfinetune.notebook.controls import box, make_widget, shared_style
from nbfinetune.notebook.panel.choices import DATA_SUFFIXES, MODELS, entries_of, search_models
from nbfinetune.notebook.panel.form import Form
from nbfinetune.notebook.panel.upload import Upload
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import load_recipe

_ROWS_AT_MOST = 300
_PAUSE_SECONDS = 0.7


class _Options(anywidget.AnyWidget):
    _esm = one_module("options.js")
    title = traitlets.Unicode().tag(sync=True)
    rows: Any = traitlets.List().tag(sync=True)
    """Each has the value that is picked, and then the texts that are shown."""

    def __init__(self, on_pick: Callable[[str], None]) -> None:
        super().__init__(**shared_style(_Options))
        self.on_msg(lambda _, message, __: on_pick(message["picked"]))


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)


def ask_about_columns(function: str, recipe: Recipe) -> Any:
    with tempfile.TemporaryDirectory(prefix="nbfinetune-") as inputs:
        frozen = freeze(recipe, Path(inputs)).model_dump(mode="json", exclude_unset=True)
        return call(f"nbfinetune.data.columns:{function}", recipe=frozen)


class _Browser:
    """The kernel's files, which need not be the server's. What `about` describes can be chosen."""

    def __init__(self, control: Any, about: Callable[[Path], str | None]) -> None:
        self._control, self._about = control, about
        self.options = _Options(lambda path: self._pick(Path(path)))
        self.show(Path.cwd())

    def show(self, folder: Path) -> None:
        self.folder = folder
        found = sorted((not os.path.isdir(e), e.name.lower(), e.path) for e in entries_of(str(folder)))  # noqa: PTH112
        rows = [[str(folder.parent), "../", ""]] if folder != folder.parent else []
        for is_file, _, name in found[:_ROWS_AT_MOST]:
            path, is_folder = Path(name), not is_file
            if (about := self._about(path)) or is_folder:
                rows.append([str(path), path.name + "/" * is_folder, about or ""])
        self.options.rows, self.options.title = rows, f"Folder: {folder}"

    def _pick(self, path: Path) -> None:
        if self._about(path):
            self._control.value = _short(path)
        else:
            self.show(path)


def _model_in(path: Path) -> str | None:
    kinds = {"config.json": "model", "adapter_config.json": "adapter", "run.json": "run"}
    return next((kind for name, kind in kinds.items() if os.path.isfile(path / name)), None)  # noqa: PTH113


def _data_in(path: Path) -> str | None:
    is_data = path.name.lower().endswith((*DATA_SUFFIXES, ".txt", ".md", ".arrow"))
    return size_text(path.stat().st_size) if is_data and os.path.isfile(path) else None  # noqa: PTH113


class ModelPicker:
    def __init__(self, control: Any) -> None:
        self._search = make_widget(
            widgets.Text,
            description="Search the hub",
            placeholder="Words, then Enter",
            continuous_update=False,
        )
        self._search.observe(lambda change: self._ask(change.new.strip()), "value")
        self._models = _Options(lambda name: setattr(control, "value", name))
        self._ask("")
        hub = box("nbf-column", box("nbf-fields nbf-long", box("nbf-field", self._search)), self._models)
        self.box = box("nbf-columns", hub, box("nbf-column", _Browser(control, _model_in).options))

    def _ask(self, words: str) -> None:
        if not words:
            return self._offer(
                "Good ones to start from. A gated model needs its terms accepted, and a token.", MODELS
            )
        self._offer("Searching…", {})
        threading.Thread(target=self._find, args=[words], daemon=True).start()

    def _find(self, words: str) -> None:
        try:
            found = search_models(words)
            title = "On the hub, the most downloaded first" if found else "The hub has no such model."
        except InputError as error:
            title, found = str(error), dict(MODELS)
        if words == self._search.value.strip():
            self._offer(title, found)

    def _offer(self, title: str, models: Mapping[str, tuple[str, str, bool]]) -> None:
        self._models.title = title
        self._models.rows = [
            [name, name, size, licence, "gated" if gated else "open"]
            for name, (size, licence, gated) in models.items()
        ]


class DataPicker:
    def __init__(self, form: Form) -> None:
        self._form, self._watching = form, False
        self._timer: threading.Timer | None = None
        self._browser = _Browser(form.data, _data_in)
        self._first_row = _Options(lambda _: None)
        whole = make_widget(
            widgets.Button, description="Use this folder", tooltip="All its data files, or its images."
        )
        whole.on_click(lambda _: setattr(form.data, "value", _short(self._browser.folder)))
        files = box("nbf-column", self._browser.options, box("nbf-buttons", Upload(self._use_upload), whole))
        mapping = box("nbf-fields", *form.boxes(*form.columns, form.split))
        above = box("nbf-columns", files, box("nbf-column", self._first_row))
        self.box = box("nbf-column", above, *form.boxes(form.all_columns), mapping)
        for control in (form.data, form.split):
            control.observe(lambda _: self.read_again(), "value")

    def read_again(self) -> None:
        self.watch(self._watching)

    def _use_upload(self, path: Path) -> None:
        self._form.data.value = str(path)
        self._browser.show(Path.cwd())

    def watch(self, on: bool) -> None:
        """While on, the data's columns are read and offered. That takes a process, so only while in sight."""
        self._watching = on
        if self._timer:
            self._timer.cancel()
        self._offer(
            "Reading the columns…" if self._form.data.value else "Choose a dataset to see its columns.", {}
        )
        if on and self._form.data.value:
            self._timer = threading.Timer(_PAUSE_SECONDS, self._read)
            self._timer.daemon = True
            self._timer.start()

    def _read(self) -> None:
        title, columns = (
            "Its columns. The usual ones are recognised; say below which part any other plays.",
            {},
        )
        try:
            keys = {"model": "any", "data": self._form.resolved_keys().get("data")}
            as_stored = {"data.limit": 20, "data.eval": None, "data.formatting_func": None}
            recipe = load_recipe(keys, {**as_stored, "data.columns": {}})
            columns = ask_about_columns("columns", recipe)
        except NbfinetuneError as error:
            title = str(error)
        if self._timer is threading.current_thread():
            self._offer(title, columns)

    def _offer(self, title: str, columns: dict[str, str]) -> None:
        self._first_row.title, self._first_row.rows = (
            title,
            [[name, name, text] for name, text in columns.items()],
        )
        for control in self._form.columns:
            control.options = list(columns)
