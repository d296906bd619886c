"""What a run's methods return."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from typing import Any

from nbfinetune.errors import InputError, RunError
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of


def images_html(thumbnails: Iterable[str]) -> str:
    style = "display:inline-block;margin:2px 6px 2px 0;border:1px solid #8886"
    return "".join(
        f'<img alt="An image of the prompt" style="{style}" src="{escape(uri)}">' for uri in thumbnails
    )


@dataclass(frozen=True)
class Answer:
    """The answers to one prompt, before and after fine-tuning."""

    prompt: str
    base: str
    tuned: str
    _images: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return f"base:  {self.base}\ntuned: {self.tuned}"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{label}</th><td style="text-align:left;white-space:pre-wrap">{escape(text)}</td></tr>'
            for label, text in (("Prompt", self.prompt), ("Base", self.base), ("Tuned", self.tuned))
        )
        return f'{images_html(self._images)}<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


@dataclass(frozen=True)
class ModelVersion:
    """A version of a model in MLflow's registry."""

    name: str
    version: int
    tracking_uri: str
    """What to give to `mlflow.set_tracking_uri`, or put in MLFLOW_TRACKING_URI, before loading it."""
    registry_uri: str
    """Likewise for `mlflow.set_registry_uri`, where it is another."""

    @property
    def uri(self) -> str:
        """What to give to `mlflow.pyfunc.load_model`."""
        return f"models:/{self.name}/{self.version}"

    def __repr__(self) -> str:
        return f"{self.uri} in the MLflow store at {self.registry_uri}"


def results_of(folder: RunFolder) -> list[Any]:
    """What the ranks of a function's run returned."""
    from nbfinetune.recipe.pickles import unpack  # here, as it brings the schema: see run.py

    if not folder.function():
        raise InputError(f"The run {folder.name} trained a recipe. Its result is run.output.")
    if status_of(folder).state != "finished":
        raise RunError(
            f"The run {folder.name} was stopped before its code returned. run.resume() runs it again."
        )
    paths = [folder.result(rank) for rank in range(read_json(folder.attempts()[-1].start)["world_size"])]
    if any(path.stat().st_uid != os.getuid() for path in paths):
        raise InputError(
            f"The results of {folder.name} are another user's pickles, and reading them would run that "
            "user's code. If you trust it, copy the run's folder and open the copy."
        )
    return [unpack(path.read_bytes(), missing="***") for path in paths]
