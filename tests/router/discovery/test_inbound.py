"""Pods whose publishers connect to the gateway."""

import pytest
import zmq

from kvfold.router.discovery import inbound
from tests.ports import free_ports
from tests.scripted import port_of
from tests.servers import wait_until
from tests.wire import batch, prompt, stored, tokens


def names_in(gateway):
    return [pod["name"] for pod in gateway.pods()]


@pytest.fixture
def connect(stack):
    """A publisher that connects to the gateway, as vLLM does given an address with no *."""
    context = stack.enter_context(zmq.Context())

    def connect(gateway, topic):
        socket = stack.enter_context(context.socket(zmq.XPUB))
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.connect(gateway.get("/kv/v1/status").json()["events_listen"][0])
        socket.recv()

        def publish(seq, *events, **fields):
            socket.send_multipart([topic.encode(), seq.to_bytes(8), batch(*events, **fields)])

        return publish

    return connect


@pytest.fixture
def listening(start_gateway):
    return lambda *pods, **options: start_gateway(*pods, events_listen="127.0.0.1:0", **options)


@pytest.mark.parametrize("name", ["a", "127.0.0.1", "127.0.0.1:{port}"])
def test_a_pod_that_connects_is_known_by_its_name_or_address(listening, connect, a, name):
    a.pages["/kv_event_sources"] = {}
    gateway = listening(a.config)
    publish = connect(gateway, f"kv@{name.format(port=port_of(a.url))}@org/m")
    publish(0, stored([1], tokens(1)))
    publish(1, stored([2], tokens(2)[16:], parent=1))
    pod = gateway.caught_up("a", 1)
    assert (names_in(gateway), pod["history"], pod["problem"]) == (["a"], "complete", None)
    assert gateway.complete(prompt(2)) == ("a", 32)
    publish(0, stored([7], tokens(1)), ts=2.0)  # it has restarted
    wait_until(lambda: gateway.hits(prompt(2)) == {"a": 16})


def test_a_pod_that_reports_no_ranks_has_those_of_its_batches(listening, connect, a):
    del a.pages["/kv_event_sources"]
    gateway = listening(a.config)
    connect(gateway, "kv@a@m")(0, dp_rank=3)
    wait_until(lambda: [pod["dp_rank"] for pod in gateway.pods()] == [3])


def test_a_pod_that_connects_gets_its_snapshot_back(run_gateway, connect, start_pod, tmp_path):
    pod, options = start_pod("a", buffer_steps=2), {"events_listen": "127.0.0.1:0"}
    pod.pages["/kv_event_sources"]["0"]["endpoint"] = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    for events in ([[stored([1], tokens(1))], [], []], [[]]):
        with run_gateway(pod.config, state_dir=tmp_path, **options) as gateway:
            publish = connect(gateway, "kv@a@m")
            for each in events:
                publish(seq := pod.publisher.publish(batch(*each)), *each)
                gateway.caught_up("a", seq)
            assert gateway.hits(prompt(1)) == {"a": 16}


def test_an_unknown_sender_is_scored_until_it_has_long_been_silent(listening, connect, monkeypatch):
    gateway = listening()
    connect(gateway, "no topic of ours")(0, stored([1], tokens(1)))
    publish = connect(gateway, "kv@10.0.0.7@org/m@2")
    for rank in (0, 1):
        publish(0, stored([1], tokens(1)), dp_rank=rank)
    wait_until(lambda: [pod["last_seq"] for pod in gateway.pods()] == [0, 0])
    assert gateway.hits(prompt(1), model="org/m@2") == {"10.0.0.7": 16}
    assert gateway.pod("10.0.0.7")["url"] is None
    monkeypatch.setattr(inbound, "FORGOTTEN_S", 0)
    wait_until(lambda: not gateway.pods())


def test_a_sender_moves_to_its_pod_once_that_is_posted(listening, connect, a):
    gateway = listening()
    publish = connect(gateway, "kv@127.0.0.1@m")
    publish(0)
    wait_until(gateway.pods)
    a.pages["/kv_event_sources"] = {}
    gateway.post("/kv/v1/pods", json=a.config)
    wait_until(lambda: names_in(gateway) == ["a"])
    publish(1, stored([1], tokens(1)))
    wait_until(lambda: gateway.hits(prompt(1)) == {"a": 16})


def test_a_batch_just_after_a_removal_does_not_bring_the_pod_back(listening, connect, a):
    gateway = listening()
    publish = connect(gateway, "kv@gone@m")
    publish(0, stored([1], tokens(1)))
    wait_until(gateway.pods)
    gateway.delete("/kv/v1/pods/gone")
    publish(1, stored([1], tokens(1)))
    for name in ("x", "y"):  # by the time that these are in, the late batch has been looked at
        connect(gateway, f"kv@{name}@m")(0)
        wait_until(lambda: name in names_in(gateway))  # noqa: B023
    assert (names_in(gateway), gateway.hits(prompt(1))) == (["x", "y"], {})
    gateway.post("/kv/v1/pods", json=a.config | {"name": "gone"})  # nor does it reach a successor
    connect(gateway, "kv@z@m")(0)
    wait_until(lambda: "z" in names_in(gateway))
    assert gateway.hits(prompt(1)) == {}
