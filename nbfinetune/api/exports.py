"""What a `Run` does with its result. Each method waits for the run, and works in a child process."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from nbfinetune import hooks
from nbfinetune.api.results import Answer, ModelVersion
from nbfinetune.api.server import Server
from nbfinetune.errors import InputError
from nbfinetune.launch.child import call
from nbfinetune.runs.disk import existing
from nbfinetune.runs.files import read_json
from nbfinetune.runs.folder import RunFolder
from nbfinetune.shell import in_kernel

if TYPE_CHECKING:
    from nbfinetune.api.evaluation import Evaluation
    from nbfinetune.recipe import Recipe

Checkpoint = int | Literal["last", "best"] | None
Dtype = Literal["bf16", "fp16", "fp32"] | None
Folder = str | os.PathLike[str] | None


def say(text: str) -> None:
    print(text, file=sys.stdout if in_kernel() else sys.stderr, flush=True)


def _new_folder(output: Folder) -> Path | None:
    target = None if output is None else Path(output).expanduser().resolve()
    if target is None:
        return None
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target} already exists. Give a new or empty folder.")
    if target == Path.cwd() or target.is_mount():
        raise InputError(f"{target} cannot be replaced in one piece. Give a new folder inside it.")
    above = existing(target.parent)
    if not (above.is_dir() and os.access(above, os.W_OK)):
        raise InputError(f"Cannot write in {above}. Give another folder.")
    return target


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number, 1 or more.")


def _read_as_in_training(data: Any, recipe: "Recipe", inputs: Path) -> dict[str, Any]:
    """A frozen `data:` section for other rows, like a recipe's `eval`."""
    from nbfinetune.recipe.data import HOW_TO_READ, Source, is_section
    from nbfinetune.recipe.freeze import freeze
    from nbfinetune.recipe.load import given_keys, load_recipe

    given = dict(given_keys(data)) if is_section(data) else {"source": data}
    if "eval" in given:
        raise InputError("data.eval: all of this data is for evaluation. Remove the key.")
    kept = {*HOW_TO_READ, "on_bad_rows", "split_turns", "label_names", "max_pixels"}
    kept |= set() if "source" in given else Source.model_fields.keys() - {"limit"}
    shared = {key: value for key, value in given_keys(recipe.data).items() if key in kept}
    frozen = freeze(load_recipe({"model": recipe.model, "data": shared | given}), inputs)
    return frozen.model_dump(mode="json", exclude_unset=True)["data"]


class Exports:
    """`checkpoint` is a step, "last" or "best". Left out, it is the run's output."""

    @property
    def _folder(self) -> RunFolder:
        raise NotImplementedError

    _report: Callable[[str], None] = staticmethod(say)

    def _await_result(self, of_a_checkpoint: bool) -> None:
        raise NotImplementedError

    def _await_plan(self) -> None:
        raise NotImplementedError

    def _export(self, function: str, **arguments: Any) -> Any:
        checkpoint = arguments.get("checkpoint")
        if hasattr(checkpoint, "__index__"):  # a step from `metrics` is one of NumPy's
            arguments["checkpoint"] = int(arguments["checkpoint"])
        elif checkpoint not in (None, "last", "best"):
            raise InputError(f'checkpoint is a step, "last" or "best", not {checkpoint!r}.')
        if arguments.get("dtype") not in (None, "bf16", "fp16", "fp32"):
            raise InputError(f"dtype is bf16, fp16 or fp32, not {arguments['dtype']!r}.")
        self._await_result(checkpoint is not None)
        name = f"nbfinetune.{function}"
        return call(name, on_progress=self._report, run=self._folder.path, **arguments)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, prompt: str, *, images: Any = ..., system: str | None = ..., max_new_tokens: int = ...
    ) -> Answer: ...
    @overload
    def chat(
        self, prompt: Sequence[str], *, images: Any = ..., system: str | None = ..., max_new_tokens: int = ...
    ) -> list[Answer]: ...

    def chat(
        self,
        prompt: str | Sequence[str],
        *,
        images: Any = None,
        system: str | None = None,
        max_new_tokens: int = 256,
    ) -> Answer | list[Answer]:
        """The greedy answers of the base and the tuned model. Each call loads them, so pass many at once.

        `images` are paths, PIL images or bytes. With a list of prompts, it has an item for each prompt.
        """
        from nbfinetune.pictures import from_data_uri, open_image, thumbnail
        from nbfinetune.recipe.images import image_uris

        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        if not all(isinstance(text, str) for text in prompts):
            raise InputError("chat() takes a text, or a list of texts.")
        check_count("max_new_tokens", max_new_tokens)
        each = [images] * len(prompts) if isinstance(prompt, str) or images is None else images
        if not isinstance(each, list | tuple) or len(each) != len(prompts):
            raise InputError(
                "With a list of prompts, `images` needs an item for each: an image, a list or None."
            )
        uris = list(map(image_uris, each))
        pairs = self._export(
            "inference.chat:chat", prompts=prompts, system=system, max_new_tokens=max_new_tokens, images=uris
        )
        shown = [tuple(thumbnail(open_image(from_data_uri(uri))) for uri in own) for own in uris]
        answers = [
            Answer(text, pair[0], pair[1], small)
            for text, pair, small in zip(prompts, pairs, shown, strict=True)
        ]
        return answers[0] if isinstance(prompt, str) else answers

    def evaluate(
        self,
        data: Any = None,
        *,
        metric: Callable[[str, str], float] | Mapping[str, Callable[[str, str], float]] | None = None,
        limit: int | None = 200,
        max_new_tokens: int | None = None,
        checkpoint: Checkpoint = None,
        judge: Any = None,
        benchmarks: Any = None,
        drift: bool = True,
    ) -> "Evaluation":
        """Scores the base and the tuned model on held-out rows, and logs the scores to MLflow.

        `data` is as in a recipe; left out, it is the run's own eval rows. `metric(answer, expected)` gives
        a number or a bool; a dict names several. `limit` is the size of a random sample; None takes all.
        `max_new_tokens` is by default 256. A GRPO run is scored by its reward, with its own limit.

        `judge` says which model's answer is better: a function of (prompt, a, b), a model, or an OpenAI-style
        endpoint. `benchmarks` are tasks of lm-evaluation-harness. `drift` adds how far the model has moved on
        general prompts.
        """
        from nbfinetune.api.evaluation import Evaluation, benchmark_request, named_metrics
        from nbfinetune.api.judges import judge_of
        from nbfinetune.plan.plan import Plan
        from nbfinetune.recipe.tasks import TASKS

        metrics, recipe = named_metrics(metric), self._folder.recipe()
        if metrics and recipe.task == "grpo":
            raise InputError(
                "A GRPO run is scored by its reward, and has no expected answer for a metric. Leave it out."
            )
        check_count("max_new_tokens", 1 if max_new_tokens is None else max_new_tokens)
        check_count("limit", 1 if limit is None else limit)
        request = None if benchmarks is None else benchmark_request(benchmarks)
        referee = None if judge is None else judge_of(judge, self._report)
        with tempfile.TemporaryDirectory(prefix="nbfinetune-") as inputs:
            data = None if data is None else _read_as_in_training(data, recipe, Path(inputs))
            self._await_plan()
            plan = Plan.of(self._folder)
            if (classifies := TASKS[plan.task].classifies) and (request or referee):
                raise InputError("A classifier writes no text, so it takes no judge and no benchmarks.")
            has_rows = data is not None or plan.data["eval_rows"]
            if not has_rows and (metrics or referee or not request):
                raise InputError(
                    f"The run {self._folder.name} held out no rows. Give some: `run.evaluate('test.jsonl')`; "
                    "or train with `eval: 0.1` under `data:`."
                )
            self._await_result(checkpoint is not None)
            found: dict[str, Any] = {"task": plan.task, "rows": [], "available": 0}
            if request:  # first, since a task's name may be wrong
                found["benchmarks"] = self._export(
                    "inference.benchmarks:benchmarks", checkpoint=checkpoint, **request
                )
            options = {
                "data": data,
                "limit": limit,
                "max_new_tokens": max_new_tokens,
                "drift": drift and not classifies,
            }
            found |= self._export("inference.evaluate:evaluate", checkpoint=checkpoint, **options)
        evaluation = Evaluation(found, metrics, referee)
        track = os.environ.get("NBFINETUNE_TRACKING") != "off"
        self._export("inference.evaluate:record", checkpoint=checkpoint, track=track, **evaluation._to_log())
        return evaluation

    def merge(self, output: Folder = None, *, checkpoint: Checkpoint = None, dtype: Dtype = None) -> Path:
        """Writes a plain Transformers folder, and returns its path. `dtype` is by default the base's."""
        target = _new_folder(output)
        return Path(self._export("export.merge:merge", output=target, checkpoint=checkpoint, dtype=dtype))

    def register(
        self,
        name: str,
        *,
        alias: str | None = None,
        tags: Mapping[str, Any] | None = None,
        checkpoint: Checkpoint = None,
        dtype: Dtype = None,
        adapter: bool = False,
        new_version: bool = False,
    ) -> ModelVersion:
        """Registers the merged model, or the adapter alone, in MLflow.

        Weights that `name` already has give that version again, unless `new_version` is set.
        """
        if not (isinstance(name, str) and isinstance(alias, str | None) and isinstance(tags, Mapping | None)):
            raise InputError("register() takes a name and an alias as text, and tags as a dict.")
        if adapter and dtype:
            raise InputError("dtype is the merged model's. Leave it out to register the adapter alone.")
        texts = {str(key): str(value) for key, value in (tags or {}).items()}
        request = {"name": name, "alias": alias, "tags": texts, "new_version": new_version}
        found = self._export(
            "export.register:register", checkpoint=checkpoint, dtype=dtype, adapter=adapter, **request
        )
        return ModelVersion(**found)

    def serve(self, version: ModelVersion | str | None = None, *, port: int | None = None) -> Server:
        """Starts MLflow's server on loopback, and returns a client for it, which has its `token`.

        `version` is a ModelVersion or a `models:/` address. Left out, it is the one that this run last
        registered; if there is none, the same model is served with no registry.
        """
        if port is not None and not (isinstance(port, int) and 0 < port < 2**16):
            raise InputError(f"port is a number from 1 to 65535, not {port!r}.")
        if version is None and (last := read_json(self._folder.exports / "registered.json")):
            version = ModelVersion(**last)
        uri = version.uri if isinstance(version, ModelVersion) else version
        if uri is None:
            self._await_result(False)
        elif not (isinstance(uri, str) and uri.startswith("models:/")):
            raise InputError(f"version is what register() returned, or like models:/name/1, not {uri!r}.")
        return Server(self._folder, uri, port, self._report)

    def gguf(
        self, output: Folder = None, *, quantization: str = "q8_0", checkpoint: Checkpoint = None
    ) -> Path:
        """Writes a GGUF file and Ollama's Modelfile with your llama.cpp. Returns the GGUF file's path."""
        if not (isinstance(quantization, str) and quantization.isidentifier()):
            raise InputError(f"quantization is a name such as f16, q8_0 or q4_k_m, not {quantization!r}.")
        target = _new_folder(output)
        return Path(
            self._export("export.gguf:gguf", output=target, quantization=quantization, checkpoint=checkpoint)
        )

    def push(
        self, repo: str, *, private: bool = True, adapter: bool = False, checkpoint: Checkpoint = None
    ) -> str:
        """Uploads the merged model, or the adapter alone, to the Hugging Face Hub. Returns its address."""
        from huggingface_hub.utils import HFValidationError, validate_repo_id

        try:
            validate_repo_id(repo)
        except HFValidationError:
            raise InputError(f"{repo!r} cannot be a repository's name. Write it as owner/name.") from None
        if not isinstance(private, bool):
            raise InputError(f"private is True or False, not {private!r}.")
        return self._export(
            "export.push:push", repo=repo, private=private, adapter=adapter, checkpoint=checkpoint
        )

    def export_panel(self, name: str | None = None) -> Any:
        """A widget with catalog, schema and name fields, and Merge and Register buttons."""
        return hooks.export_panel(self, name)
