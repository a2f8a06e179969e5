import pytest

from tests.tier.pull.fixtures import pair, start_pair  # noqa: F401
from tests.tier.pull.networks import Loopback


@pytest.fixture
def network():
    return Loopback()
