import pytest

from tests.engine.pods import running_pods


@pytest.fixture(scope="module", params=["full", "swa"])
def pods(request, tmp_path_factory):
    with running_pods([request.param] * 2, tmp_path_factory.mktemp("pods")) as pair:
        yield pair
