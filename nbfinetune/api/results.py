"""What a run's methods return."""

from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Answer:
    """The answers to one prompt, before and after fine-tuning."""

    prompt: str
    base: str
    tuned: str

    def __str__(self) -> str:
        return f"base:  {self.base}\ntuned: {self.tuned}"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{label}</th><td style="text-align:left;white-space:pre-wrap">{escape(text)}</td></tr>'
            for label, text in (("Prompt", self.prompt), ("Base", self.base), ("Tuned", self.tuned))
        )
        return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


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
