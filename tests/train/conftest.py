import pytest

from tests.train import grpo


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return grpo.save_model(tmp_path_factory.mktemp("policy"))
