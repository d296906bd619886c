"""The panel's "will it fit": worked out in a thread, once the typing has paused."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets

from nbfinetune.api.estimate import estimate_with
from nbfinetune.notebook.controls import box, make_widget, message_of, set_shown
from nbfinetune.recipe import Recipe

_PAUSE_SECONDS = 0.7


class EstimateBox:
    def __init__(
        self, apply: Callable[[Mapping[str, Any]], None], show_errors: Callable[[str], None]
    ) -> None:
        self._show_errors = show_errors
        self._text = make_widget(widgets.HTML)
        self._apply = make_widget(widgets.Button, description="Make that change", icon="magic")
        self._apply.on_click(lambda _: apply(self._change or {}))
        self.box = box("nbf-forecast", self._text, box("nbf-buttons", self._apply))
        self._recipe: Recipe | None = None
        self._timer: threading.Timer | None = None
        self._show("", None)

    def ask(self, recipe: Recipe | None, data: dict[str, Any] | None) -> None:
        """With no recipe, while the form is incomplete, nothing is shown. `data` is a preview's."""
        self._recipe = recipe
        if self._timer:
            self._timer.cancel()
        if recipe is None:
            return self._show("", None)
        self.box.add_class("nbf-stale")
        self._apply.disabled = True
        self._timer = threading.Timer(_PAUSE_SECONDS, self._work_out, [recipe, data])
        self._timer.daemon = True
        self._timer.start()

    def _work_out(self, recipe: Recipe, data: dict[str, Any] | None) -> None:
        try:
            found, problem = estimate_with(recipe, data, advice="; Preview data measures them"), ""
        except Exception as error:
            found, problem = None, message_of(error)
        if recipe is self._recipe:  # or the form has changed while the hub was asked
            self._show(found._repr_html_() if found else "", found.change if found else None)
            if problem:
                self._show_errors(problem)

    def _show(self, html: str, change: dict[str, Any] | None) -> None:
        self._text.value, self._change, self._apply.disabled = html, change, False
        set_shown(self.box.children[1], bool(change))
        set_shown(self.box, bool(html))
        self.box.remove_class("nbf-stale")
