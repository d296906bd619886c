"""Fixtures for every test: a home of its own, a tiny model, and a few conversations."""

import os
import shutil

import pytest

from nbfinetune.plan.hardware import visible_gpus
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.worker.compat import hide_deepspeed
from tests import tiny
from tests.thorough import THOROUGH

os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # as in our workers: tests share the CPU
if not visible_gpus():
    # Triton's interpreter runs our kernels on a CPU. It must be chosen before anything imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"
hide_deepspeed()


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.name for part in THOROUGH):
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(autouse=True)
def home(tmp_path, tmp_path_factory, monkeypatch, request):
    """An NBFINETUNE_HOME with no runs. Those that a test leaves going are stopped after it."""
    path = tmp_path / "home"
    monkeypatch.setenv("NBFINETUNE_HOME", str(path))
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    if request.node.get_closest_marker("slow"):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # a user's run has no interpreter
        if not request.node.get_closest_marker("cold"):
            # Most runs are of the same rows, and to load a tokenizer takes longer than to train on them.
            (shared := tmp_path_factory.getbasetemp() / "tokenised").mkdir(exist_ok=True)
            (path / "cache").mkdir(parents=True)
            (path / "cache/data").symlink_to(shared)
    yield path
    from nbfinetune import Run

    for info in path.glob("runs/*/run.json"):
        if not status_of(folder := RunFolder(info.parent)).ended:
            Run(folder.path).stop(force=True)


@pytest.fixture
def no_mlflow(monkeypatch):
    """For runs whose tracking is not the point: starting MLflow takes as long as the tiny run."""
    monkeypatch.setenv("NBFINETUNE_TRACKING", "off")


@pytest.fixture(scope="session")
def need_program():
    def need(name, package):
        if path := shutil.which(name):
            return path
        message = f"{name} is not installed; install the package {package}"
        return pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)

    return need


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and a chat template."""
    return tiny.save_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """A JSONL file of 22 conversations of uneven length."""
    return tiny.write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")
