"""Fixtures for every test: a home of its own, a tiny model, and a few conversations."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from nbfinetune.compat import hide_deepspeed
from nbfinetune.launch.child import call
from nbfinetune.plan.hardware.placement import visible_gpus
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.status import status_of
from nbfinetune.supervisor.processes import child_environment
from tests import tiny
from tests.thorough import THOROUGH

pytest_plugins = ["tests.cluster.fixtures", "tests.faults.fixtures"]

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests share the CPU, and their models are tiny
if not visible_gpus():
    # Triton's interpreter runs our kernels on a CPU. It must be chosen before anything imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"
hide_deepspeed()


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.name for part in THOROUGH):
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="session")
def preloaded():
    """The variables with which workers are forked from a process that has done their imports."""
    here = Path(__file__).with_name("preloaded")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(here), os.environ.get("PYTHONPATH")]))}
    inherited = {name: value for name, value in child_environment().items() if name != "TRITON_INTERPRET"}
    # Not under tmp_path, which can be too long for a socket's address.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listening:
        listening.bind(f"{folder}/server")
        listening.listen()
        command = [sys.executable, "-P", here / "server.py", str(listening.fileno())]
        options = {"stdin": subprocess.PIPE, "pass_fds": [listening.fileno()], "env": inherited | env}
        with subprocess.Popen(command, **options) as server:
            listening.close()
            yield env | {"PRELOADED_SERVER": f"{folder}/server", "RANK_HOOK": str(here / "endless.py")}
            server.kill()


@pytest.fixture(scope="session")
def session_home(tmp_path_factory, preloaded):
    """`with session_home() as path:` gives a fixture that outlives its test a home, and forked workers."""

    @contextlib.contextmanager
    def enter():
        path = tmp_path_factory.mktemp("session") / "home"
        with pytest.MonkeyPatch.context() as patch:
            use_home(patch, path)
            patch.delenv("TRITON_INTERPRET", raising=False)
            for name, value in (preloaded | {"NBFINETUNE_TRACKING": "off"}).items():
                patch.setenv(name, value)
            yield path

    return enter


@pytest.fixture(scope="session")
def empty_store(session_home):
    """An MLflow store with no runs. Making its tables takes seconds, and copying it does not."""
    with session_home() as path:
        path.mkdir()
        assert call("nbfinetune.tracking.probe:trouble") is None
    (path / "mlflow.db").chmod(0o600)
    return path / "mlflow.db"


def use_home(patch, path):
    patch.setenv("NBFINETUNE_HOME", str(path))
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        patch.delenv(name)
    patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture(autouse=True)
def home(tmp_path, tmp_path_factory, monkeypatch, request):
    """An NBFINETUNE_HOME with no runs. Those that a test leaves going are stopped after it."""
    use_home(monkeypatch, path := tmp_path / "home")
    if request.node.get_closest_marker("slow"):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # a user's run has no interpreter
        if not any(map(request.node.get_closest_marker, ("own_imports", "gpu"))):
            for name, value in request.getfixturevalue("preloaded").items():
                monkeypatch.setenv(name, value)
        if not request.node.get_closest_marker("cold"):
            # Most runs are of the same rows, and to load a tokenizer takes longer than to train on them.
            (shared := tmp_path_factory.getbasetemp() / "tokenised").mkdir(exist_ok=True)
            (path / "cache").mkdir(parents=True)
            (path / "cache/data").symlink_to(shared)
            if not request.node.get_closest_marker("gpu"):  # they track nothing, and so need no MLflow
                shutil.copy(request.getfixturevalue("empty_store"), path)
    yield path
    from nbfinetune import Run

    for info in path.glob("runs/*/run.json"):
        if not status_of(folder := RunFolder(info.parent)).ended:
            Run(folder.path).stop(force=True)


@pytest.fixture(autouse=True)
def seeded():
    """A test's random tensors are the same whichever tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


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


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model that sees, by its family."""
    from tests import seeing

    return functools.cache(lambda family: seeing.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def ranks():
    from tests.train.ranks import Ranks

    yield (pool := Ranks())
    pool.close()
