"""The MLflow model that a run becomes: its files, signature, example, requirements and code."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, llm
from mlflow.types.schema import AnyType, Array

from nbfinetune.runs.files import read_json


@dataclass(frozen=True)
class Package:
    """It is what MLflow calls a flavor: a thing with `save_model`."""

    identity: str
    """The same for the same weights."""
    task: str
    step: int
    adapter: bool
    requirements: list[str]
    sees: bool
    loader: str
    """The source of the module that loads it."""
    loader_name: str
    write_files: Callable[[Path], None]
    """Puts `model/`, and what the loader reads, into a folder."""

    def save_model(self, path: str, mlflow_model: Any = None, **_: Any) -> None:
        mlflow_model = mlflow_model or Model()
        signature, example = _interface(self.task, self.sees)
        with tempfile.TemporaryDirectory() as code:
            (module := Path(code, f"{self.loader_name}.py")).write_text(self.loader, encoding="utf-8")
            mlflow.pyfunc.save_model(
                path,
                loader_module=self.loader_name,
                code_paths=[str(module)],
                mlflow_model=mlflow_model,
                signature=signature,
                input_example=example,
                pip_requirements=self.requirements,
                metadata={"task": self.task},
            )
        self.write_files(Path(path))
        if not self.adapter:
            _add_transformers_flavor(mlflow_model, Path(path), self.task)
        mlflow_model.model_size_bytes = sum(file.stat().st_size for file in Path(path).rglob("*"))
        mlflow_model.save(Path(path, "MLmodel"))


def _interface(task: str, sees: bool) -> tuple[Any, Any]:
    if task == "text-classification":
        outputs = Schema([ColSpec("string", "label"), ColSpec("double", "score")])
        return ModelSignature(Schema([ColSpec("string")]), outputs), ["A text to classify."]
    # As parameters too: there a request's `"temperature": 0` may be a whole number.
    params = ParamSchema([ParamSpec("temperature", "double", 0.0), ParamSpec("max_tokens", "long", 256)])
    if task == "llm/v1/chat":
        # MLflow's own schema takes a content only as text, and not as parts.
        free = ColSpec(Array(AnyType()), "messages")
        inputs = Schema(
            [free if sees and each.name == "messages" else each for each in llm.CHAT_MODEL_INPUT_SCHEMA]
        )
        signature = ModelSignature(inputs, llm.CHAT_MODEL_OUTPUT_SCHEMA, params)
        return signature, {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    signature = ModelSignature(
        llm.COMPLETIONS_MODEL_INPUT_SCHEMA, llm.COMPLETIONS_MODEL_OUTPUT_SCHEMA, params
    )
    return signature, {"prompt": "Once upon a time", "max_tokens": 32}


def _add_transformers_flavor(mlflow_model: Any, path: Path, task: str) -> None:
    """So that `mlflow.transformers.load_model` gives a pipeline over the same files.

    MLflow's own `save_model` would import torch, copy the weights, and ask the hub about a local folder.
    """
    classifies, model = task == "text-classification", path / "model"
    weights = ("*.safetensors", "*.safetensors.index.json", "README.md")
    shutil.copytree(model, path / "components" / "tokenizer", ignore=shutil.ignore_patterns(*weights))
    mlflow_model.add_flavor(
        "transformers",
        transformers_version=version("transformers"),
        code=None,
        task="text-classification" if classifies else "text-generation",
        instance_type="TextClassificationPipeline" if classifies else "TextGenerationPipeline",
        torch_dtype=None,
        pipeline_model_type=read_json(model / "config.json")["architectures"][0],
        source_model_name=read_json(path / "served.json")["name"],
        model_binary="model",
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
        **({} if classifies else {"inference_task": task}),
    )
