import pytest

from tests.train.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    yield (pool := Ranks())
    pool.close()
