import pytest

from tests.faults.runs import SETTINGS, Faults
from tests.training import curve, start, weights


@pytest.fixture(scope="session")
def uninterrupted(session_home, tiny_model, chats):
    """The losses and the adapter of a run on two local ranks."""
    with session_home():
        run = start(tiny_model, chats, **SETTINGS).wait()
        return curve(run), weights(run.output)


@pytest.fixture
def faults(tmp_path, monkeypatch, no_mlflow, tiny_model, chats, uninterrupted):
    made = Faults(tmp_path, tiny_model, chats, uninterrupted)
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    return made
