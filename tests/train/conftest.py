import pytest

from tests.train import grpo
from tests.train.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    yield (pool := Ranks())
    pool.close()


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return grpo.save_model(tmp_path_factory.mktemp("policy"))
