"""Two nodes, each with a CPU pod and a tier. The tiers are in network namespaces of their own."""

import contextlib
from typing import NamedTuple

from tests.engine.pods import EnginePod, wait_until_up
from tests.inference.pods import ENVIRONMENT, connector_flags, cpu_flags
from tests.ports import free_ports
from tests.servers import wait_until
from tests.tier.pull.networks import namespaces
from tests.tier.pull.rig import PullTier, pull_tier


class Node(NamedTuple):
    tier: PullTier
    pod: EnginePod


@contextlib.contextmanager
def two_nodes(model, folder, blocks, longest, pool_bytes=512 << 20):
    with contextlib.ExitStack() as stack:
        network, ports, nodes = stack.enter_context(namespaces()), free_ports(6), []
        for number in range(2):
            (own := folder / str(number)).mkdir()
            tier = stack.enter_context(pull_tier(own, network, number, size=pool_bytes))
            pod = EnginePod("", ports[number::2], own / "pod.log")
            flags = cpu_flags(blocks, longest, connector_flags(tier))
            pod.start(flags=flags, model=model, environment=ENVIRONMENT)
            stack.callback(pod.kill)
            nodes.append(Node(tier, pod))
        wait_until_up(*(node.pod for node in nodes))
        wait_until(lambda: all(len(node.tier.clients()) == 2 for node in nodes), 60)
        yield nodes


def pulling_from(source):
    """The fields of a body that name a source, as a gateway writes them."""
    return {"kv_transfer_params": {"kvfold_pull_from": source}}
