import pytest

from tests.faults.runs import SETTINGS, Faults
from tests.training import curve, start, weights


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory, tiny_model, chats):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBFINETUNE_HOME", str(tmp_path_factory.mktemp("uninterrupted")))
        patch.setenv("NBFINETUNE_TRACKING", "off")
        run = start(tiny_model, chats, **SETTINGS).wait()
        return curve(run), weights(run.output)


@pytest.fixture
def faults(tmp_path, monkeypatch, no_mlflow, tiny_model, chats, uninterrupted):
    made = Faults(tmp_path, tiny_model, chats, uninterrupted)
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    return made
