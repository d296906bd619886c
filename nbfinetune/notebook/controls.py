"""What the panels are made of. They get their looks from panel.css, and so share their layouts and styles.

Each layout and style is a widget too: a message to the page, and up to 1.3 KB of a saved notebook.
"""

from html import escape
from typing import Any

import ipywidgets as widgets

from nbfinetune.errors import NbfinetuneError

_shared: dict[tuple[Any, ...], widgets.Widget] = {}


def _one(kind: type[widgets.Widget], **traits: Any) -> widgets.Widget:
    key = kind, *traits.items()
    if key not in _shared or not _shared[key].comm:
        _shared[key] = kind(**traits)
    return _shared[key]


def shared_style(kind: type[widgets.DOMWidget]) -> dict[str, widgets.Widget]:
    traits = kind.class_traits()
    return {name: _one(traits[name].klass) for name in ("layout", "style") if name in traits}


def make_widget(kind: type[widgets.DOMWidget], **traits: Any) -> Any:
    return kind(**shared_style(kind), **traits)


def box(css_class: str, *children: widgets.Widget) -> widgets.Box:
    return make_widget(widgets.Box, children=children, _dom_classes=css_class.split())


def set_shown(widget: widgets.DOMWidget, shown: bool) -> None:
    widget.layout = _one(widgets.Layout) if shown else _one(widgets.Layout, display="none")


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, NbfinetuneError) else f"{type(error).__name__}: {error}"


def alert(text: str) -> str:
    return f'<pre class="nbf-error" role="alert">{escape(text)}</pre>' if text else ""
