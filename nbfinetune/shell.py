"""The IPython shell that this process is, if it is one. Asking does not import IPython."""

import sys
from typing import Any


def current_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_kernel() -> bool:
    return getattr(current_shell(), "kernel", None) is not None
