"""Pulls through Mooncake itself, between two network namespaces."""

import os
import subprocess
import sys

import pytest

from tests.servers import wait_until
from tests.tier.pull.fixtures import pair, start_pair  # noqa: F401
from tests.tier.pull.networks import namespaces
from tests.tier.pull.rig import begin_pull, pull, pull_at_last
from tests.tier.pull.test_faults import *  # noqa: F403
from tests.tier.rig import text

WITH_NO_KEY = """
import sys
from mooncake.engine import TransferEngine
own, peer, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
engine = TransferEngine()
engine.initialize(own, "P2PHANDSHAKE", "tcp", "")
buffer, pool = engine.allocate_managed_buffer(size), engine.get_first_buffer_address(peer)
assert engine.transfer_sync_read(peer, buffer, pool, size) == 0
sys.stdout.buffer.write(engine.read_bytes_from_buffer(buffer, size))
engine.write_bytes_to_buffer(buffer, bytes(size), size)
assert engine.transfer_sync_write(peer, buffer, pool, size) == 0
"""


@pytest.fixture
def network(stack):
    return stack.enter_context(namespaces())


def test_a_firewall_before_its_ports_costs_only_the_pulls(start_pair, network):  # noqa: F811
    source, writer, puller, reader = start_pair(is_measured=False)
    rule = "ipproto tcp sport 15000-17000 blackhole"
    network.run(0, f"ip rule add {rule}")
    assert writer.store(text(1))
    assert pull(reader, source, text(1)) == 0
    assert reader.store(text(2))
    assert reader.load(text(2))
    wait_until(lambda: puller.pulls().counters.failed_reads, 30)
    network.run(0, f"ip rule delete {rule}")
    pull_at_last(reader, source, text(1))


def test_a_node_that_vanishes_frees_the_slots_once_connecting_has_timed_out(pair, network):  # noqa: F811
    source, writer, puller, reader = pair
    sooner = "echo 1 > /proc/sys/net/ipv4/tcp_syn_retries"  # of this namespace alone
    subprocess.run([*network.inside(1), "sh", "-c", sooner], check=True)
    used, rule = puller.status().used_bytes, f"to {network.hosts[1]} blackhole"
    assert writer.store(text(1, 50))
    puller.set(hold=True)
    begin_pull(reader, source, text(1, 50))
    puller.wait_until_held()
    network.run(0, f"ip rule add {rule}")
    puller.set()
    wait_until(lambda: not puller.pulls().read_queue_bytes, 100)
    assert (reader.hit(text(1, 50)), puller.status().used_bytes) == (0, used)
    network.run(0, f"ip rule delete {rule}")
    pull_at_last(reader, source, text(1, 50))


def test_its_ports_and_the_pool_are_as_open_as_the_docs_say(pair, network):  # noqa: F811
    writer = pair.writer
    listing = subprocess.check_output([*network.inside(0), "ss", "-Hltn"], text=True)
    sockets = dict(line.split()[3].rsplit(":", 1) for line in listing.splitlines())
    assert sockets.pop(network.hosts[0]) == str(network.port)
    assert set(sockets) == {"0.0.0.0", "*"}
    assert all(15000 <= int(port) <= 17000 for port in sockets.values())

    assert writer.load(text(99))
    peer = f"{network.hosts[0]}:{sockets['0.0.0.0']}"
    command = [sys.executable, "-c", WITH_NO_KEY, network.hosts[1], peer, str(1 << 20)]
    quiet = os.environ | {"MC_LOG_LEVEL": "ERROR"}
    seen = subprocess.check_output([*network.inside(1), *command], env=quiet, timeout=60)
    memory = writer.ranks[0].memory
    assert any(any(memory[block]) and memory[block] in seen for block in range(memory.blocks))
    with pytest.raises(AssertionError):
        writer.load(text(99))  # which checks the bytes
