"""The export panel: a model's name in the registry, with Merge and Register buttons."""

import copy
import threading
from collections.abc import Callable
from html import escape
from typing import Any

import anywidget
import ipywidgets as widgets

from nbfinetune.api.run import Run
from nbfinetune.errors import InputError
from nbfinetune.notebook.assets import static_text
from nbfinetune.notebook.controls import alert, box, make_widget, message_of


class _Style(anywidget.AnyWidget):
    _esm = "export default { render() {} };"
    _css = static_text("chart.css") + static_text("panel.css")


class ExportPanel(widgets.Box):
    """`name` fills the fields in: `catalog.schema.name`, or a name alone."""

    def __init__(self, run: Run, name: str | None = None) -> None:
        self._run = copy.copy(run)
        self._run._report = self._show
        parts = name.split(".") if name and name.count(".") == 2 else ["", "", name or run.name]
        hints = ("Unity Catalog only", "Unity Catalog only", "", "optional")
        self._fields = {
            label: make_widget(widgets.Text, value=value, description=label, placeholder=hint)
            for label, value, hint in zip(
                ("Catalog", "Schema", "Name", "Alias"), [*parts, ""], hints, strict=True
            )
        }
        self._merge = make_widget(widgets.Button, description="Merge", icon="compress")
        self._register = make_widget(
            widgets.Button, description="Register", button_style="primary", icon="upload"
        )
        self._message = make_widget(widgets.HTML)
        self._merge.on_click(lambda _: self._begin(lambda: f"The merged model is in {self._run.merge()}"))
        self._register.on_click(lambda _: self._begin(self._registered))
        fields = box("nbf-fields", *self._fields.values())
        self._buttons, self._is_busy = box("nbf-buttons", self._merge, self._register), False
        super().__init__(
            [fields, self._buttons, self._message, _Style()],
            _dom_classes=["nbf", "nbf-panel", "nbf-needs-kernel"],
        )

    def _repr_mimebundle_(self, **options: Any) -> Any:
        # What a saved notebook shows.
        text = f"Export panel of {self._run.name}: the same as run.merge() and run.register(name)."
        return {**super()._repr_mimebundle_(**options), "text/plain": text}

    def _registered(self) -> str:
        catalog, schema, name, alias = (field.value.strip() for field in self._fields.values())
        if not name or bool(catalog) != bool(schema):
            raise InputError("Give a name. For Unity Catalog give both a catalog and a schema too.")
        version = self._run.register(".".join(filter(None, (catalog, schema, name))), alias=alias or None)
        return f"Registered as {version!r}"

    def _begin(self, work: Callable[[], str]) -> None:
        if self._is_busy:
            return
        self._is_busy = True
        self._buttons.add_class("nbf-stale")  # a disabled button would lose the keyboard's focus
        self._messages: list[str] = []
        going = self._run.status in ("queued", "running")
        self._show(f"Waiting for {self._run.name} to end." if going else "Working…")
        threading.Thread(target=self._work, args=[work], daemon=True).start()

    def _work(self, work: Callable[[], str]) -> None:
        try:
            self._show(work())
        except Exception as error:  # raised in a thread, it would reach nobody
            self._message.value = alert(message_of(error))
        finally:
            self._buttons.remove_class("nbf-stale")
            self._is_busy = False

    def _show(self, text: str) -> None:
        # The line before stays, since it may be a finding, such as a quantised run's drift.
        self._messages = [*self._messages[-1:], text] if self._messages != ["Working…"] else [text]
        lines = "<br>".join(map(escape, self._messages))
        self._message.value = f'<p role="status" class="tex2jax_ignore mathjax_ignore">{lines}</p>'
