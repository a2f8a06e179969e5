"""A tier without --events publishes only while a pod asks, and only where it asks."""

import contextlib
import errno
from pathlib import Path
from unittest.mock import Mock

import pytest
import zmq

from kvfold.tier.event_sockets import EventSockets, host_bound_by, own_network
from kvfold.tier.protocol import EventsHost
from tests.servers import wait_until
from tests.tier.plain import plain_tier
from tests.tier.rig import namespace, text

LISTENING = "0A"


@pytest.fixture
def tier(stack, tmp_path_factory):
    return stack.enter_context(plain_tier(tmp_path_factory.mktemp("t")))


def listening(tier):
    """The addresses of its TCP ports, as the kernel spells them."""
    process, own = Path(f"/proc/{tier.process.pid}"), set()
    for file in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(file.readlink()))
    tables = [table.read_text().splitlines()[1:] for table in (process / "net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    found = [row[1] for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in own]
    return [address.partition(":")[0] for address in found]


def following(tier, pod):
    events, replay = next(client.events for client in tier.clients() if client.events)
    return pod.config | {"tier": events, "tier_replay": replay}


def test_its_ports_are_open_only_while_a_pod_asks(tier, start_engine):
    assert start_engine(tier).store(text(1))
    assert listening(tier) == []
    asking = start_engine(tier, events_host="127.0.0.1")
    assert listening(tier) == ["0100007F"] * 2
    asking.close()
    wait_until(lambda: not listening(tier))
    start_engine(tier, events_host="127.0.0.2")
    assert listening(tier) == ["0200007F"] * 2


def test_a_namespace_is_published_once_one_of_its_pods_asks(tier, start_engine, start_gateway, a):
    prompt = text(1)
    assert start_engine(tier).store(prompt)
    assert start_engine(tier, namespace(model="n"), events_host="127.0.0.1").store(text(2))
    gateway = start_gateway(following(tier, a), following(tier, a) | {"name": "n", "model": "n"})
    wait_until(lambda: gateway.hits(text(2).tokens, model="n") == {"n": 128})
    assert gateway.pod("a")["tier"]["blocks"] == 0
    asking = start_engine(tier, events_host="127.0.0.1")
    wait_until(lambda: gateway.hits(prompt.tokens) == {"a": 128})
    asking.close()
    wait_until(lambda: gateway.pod("a")["tier"]["blocks"] == 0)


def test_a_pod_that_asks_for_another_address_gets_chunks_but_no_events(tier, start_engine):
    start_engine(tier, namespace(ranks=1), events_host="127.0.0.1")
    assert start_engine(tier, namespace(ranks=1, model="n"), events_host="127.0.0.2").store(text(1))
    assert [bool(client.events) for client in tier.clients()] == [True, False]
    assert listening(tier) == ["0100007F"] * 2
    assert "other pods have them on 127.0.0.1; give the tier --events" in tier.log.read_text()


def test_a_pod_in_a_container_does_not_open_the_node_s_ports(tier, start_engine, monkeypatch):
    monkeypatch.setattr("kvfold.tier.client.own_network", lambda: own_network() + 1)
    assert start_engine(tier, events_host="127.0.0.1").store(text(1))
    assert listening(tier) == []
    assert "a network of its own; give the tier --events" in tier.log.read_text()


def test_a_tier_that_lacks_descriptors_for_events_goes_on(monkeypatch):
    monkeypatch.setattr("zmq.Context.socket", Mock(side_effect=zmq.ZMQError(errno.EMFILE)))
    assert EventSockets(None).open_for(EventsHost("127.0.0.1", own_network())) is None


def test_a_name_is_no_address(tier, start_engine):
    assert start_engine(tier, events_host="lo").store(text(1))
    assert listening(tier) == []
    assert "not an IP address" in tier.log.read_text()


def test_the_flag_overrules_the_pods(start_tier, start_engine):
    tier = start_tier()
    start_engine(tier, events_host="127.0.0.2")
    start_engine(tier)
    assert {client.events for client in tier.clients()} == {(tier.events, tier.replay)}
    assert listening(tier) == ["0100007F"] * 2


@pytest.mark.parametrize(
    ("endpoint", "node_ip", "host"),
    [
        ("tcp://*:0", "10.0.0.5", "10.0.0.5"),
        ("tcp://*:0", "0.0.0.0", None),
        ("tcp://*:5557", "10.0.0.5", "*"),
        ("tcp://[::ffff:127.0.0.1]:5557", "10.0.0.5", "127.0.0.1"),
        ("tcp://0.0.0.0:5557", "10.0.0.5", None),  # vLLM connects to it
        ("ipc:///run/events", "10.0.0.5", None),
    ],
)
def test_a_pod_asks_only_for_the_address_that_it_listens_on(endpoint, node_ip, host):
    assert host_bound_by(endpoint, lambda: node_ip) == host
