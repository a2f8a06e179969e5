import pytest

from tests.inference.pods import connector_flags, cpu_pods
from tests.servers import wait_until
from tests.tier.rig import running_tier

BLOCKS, LONGEST = 32, 384


@pytest.fixture(scope="session", params=["tiny-hybrid", "smollm2"])
def node(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    with running_tier(folder, size=512 << 20) as tier:
        flags = [*connector_flags(tier), "--max-num-batched-tokens", "128"]  # prefill in parts
        with cpu_pods(request.param, 2, folder, BLOCKS, LONGEST, flags) as pods:
            yield tier, pods


@pytest.fixture
def tier(node):
    """Once each pod's scheduler and worker have found it."""
    tier, _ = node
    if tier.process.poll() is not None:
        tier.start()
    wait_until(lambda: len(tier.clients()) == 4, 60)
    return tier


@pytest.fixture
def first(node, tier):
    return node[1][0]


@pytest.fixture
def second(node, tier):
    return node[1][1]
