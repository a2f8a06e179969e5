import pytest

from kvfold.indexer import PrefixIndex, Prompt


@pytest.fixture
def index():
    return PrefixIndex()


@pytest.fixture
def pod(index):
    return index.add_pod("a", "m")


@pytest.fixture
def hit(index):
    """The longest hit of a prompt, on any pod."""

    def hit(ids, **keys):
        return max((each.hit_tokens for each in index.score("m", Prompt(ids, **keys))), default=0)

    return hit
