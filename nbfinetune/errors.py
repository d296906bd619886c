"""The two ways in which nbfinetune reports trouble to its user."""


class NbfinetuneError(Exception):
    """An error whose message says all there is to say."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: a notebook shows the message without our stack.
        return [f"{type(self).__name__}: {self}"]


class InputError(NbfinetuneError, ValueError):
    """Something the user gave is wrong. The message names the cause and the fix. Exit status 2."""


class RunError(NbfinetuneError, RuntimeError):
    """A run, or work on its result, failed. Exit status 1."""
