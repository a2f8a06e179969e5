import pytest

from tests.tier.disk.rig import DiskTier


@pytest.fixture
def new_tier(stack, tmp_path_factory):
    """Makes one that is yet to be started."""

    def new(*arguments, **options):
        tier = DiskTier(tmp_path_factory.mktemp("d"), *arguments, **options)
        stack.callback(lambda: hasattr(tier, "process") and tier.kill())
        return tier

    return new


@pytest.fixture
def tier(new_tier):
    return new_tier().start()
