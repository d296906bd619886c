"""Fine-tune a language model from a notebook."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from nbfinetune import hooks

__version__ = "0.2.0"

# Loaded on first use: every worker imports this package, and none of them needs the notebook's side.
_PUBLIC = {
    "Chat": "nbfinetune.notebook.chat",
    "Comparison": "nbfinetune.api.compare",
    "InputError": "nbfinetune.errors",
    "Panel": "nbfinetune.notebook.panel.panel",
    "Recipe": "nbfinetune.recipe",
    "Run": "nbfinetune.api.run",
    "RunError": "nbfinetune.errors",
    "Sweep": "nbfinetune.api.sweep",
    "compare": "nbfinetune.api.compare",
    "estimate": "nbfinetune.api.estimate",
    "distributed": "nbfinetune.api.distributed",
    "finetune": "nbfinetune.api.finetune",
    **dict.fromkeys(("local_rank", "log", "output_dir", "rank", "world_size"), "nbfinetune.runs.inside"),
    "preview": "nbfinetune.api.preview",
}
__all__ = list(_PUBLIC)


def _on_first_use(module: str, name: str) -> Callable[..., Any]:
    return lambda *arguments: getattr(import_module(module), name)(*arguments)


hooks.show = _on_first_use("nbfinetune.notebook.live.view", "show")
hooks.export_panel = _on_first_use("nbfinetune.notebook.export", "ExportPanel")


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'nbfinetune' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext nbfinetune`."""
    import_module("nbfinetune.notebook.magic.cell").register(shell)
