"""What a notebook keeps of a panel, so that its cell brings the panel back as it was left.

The panel sends it with its output. Our labextension copies it into the cell's metadata (see
labextension/src/saved.ts), and JupyterLab sends that to the kernel whenever the cell is run.
"""

import hashlib
from contextlib import suppress
from typing import Any

from nbfinetune.api.run import Run
from nbfinetune.api.sweep import Sweep
from nbfinetune.errors import InputError
from nbfinetune.notebook.live.view import subject_of
from nbfinetune.notebook.panel.form import Form
from nbfinetune.notebook.panel.keys import with_secrets, without_secrets
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.shell import current_shell, in_kernel


class SavedState:
    def __init__(self, form: Form) -> None:
        """`form` is as the code made it. What was saved of a panel that other code made does not count."""
        metadata = current_shell().get_parent().get("metadata", {}) if in_kernel() else {}
        self.cell_id = metadata.get("cellId")
        self.first_cell = form.cell()
        self._form, self._first_keys = form, form.keys()
        given = self.first_cell.partition("\n")[0] + dump_yaml(without_secrets(form.given))
        self._given = hashlib.sha256(given.encode()).hexdigest()[:16]
        found = metadata.get("nbfinetune")
        self._found = found if isinstance(found, dict) and found.get("given") == self._given else {}

    def restore_form(self) -> None:
        if not isinstance(cell := self._found.get("cell"), str):
            return
        with suppress(InputError):  # a notebook is anyone's file
            self._form.take_cell(cell)
            keys = without_secrets(self._form.keys())
            self._form.fill(with_secrets(keys, self._first_keys) if self._found.get("same_secrets") else keys)

    def last_run(self) -> Run | Sweep | None:
        with suppress(InputError, KeyError, TypeError, IndexError):
            subject = self._found["run"]
            run = (Sweep if subject["kind"] == "sweep" else Run)(subject["names"][0])
            if set(subject_of(run)["created"]) <= set(subject["created"]):
                return run
        return None

    def metadata(self, subject: dict[str, Any] | None) -> dict[str, Any]:
        """`subject` is that of the run which the panel shows."""
        keys = self._form.keys()
        return {
            "given": self._given,
            "cell": self._form.cell(secrets=False),
            # Then the code gives the values of `env` and `setup` again.
            "same_secrets": with_secrets(without_secrets(keys), self._first_keys) == keys,
            "run": subject,
        }
