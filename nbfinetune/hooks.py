"""What the API asks of a front end. The package's `__init__` plugs the notebook's in."""

from collections.abc import Callable
from typing import Any

show: Callable[[Any], None]
"""Displays a Run or a Comparison."""
export_panel: Callable[[Any, str | None], Any]
"""Makes the widget that merges and registers a Run under a name."""
