"""Every spelling of an event is read, and one that is senseless or too large costs only itself."""

import contextlib
import socketserver
import threading

import pytest
import zmq

from tests.scripted import port_of
from tests.servers import wait_until
from tests.wire import BLOCK, batch, group, prompt, removed, stored, tokens

MAX_PAYLOAD = 32 << 20
HASHES = {
    "signed": [-(2**63), -1],
    "unsigned": [2**63 + 1, 2**64 - 2],
    "digests": [bytes(range(32)), bytes(range(1, 33))],
}


def as_maps(hashes):
    return stored(hashes, tokens(2)), removed(hashes)


def as_arrays(hashes):
    return ["BlockStored", hashes, None, tokens(2), BLOCK, None], ["BlockRemoved", hashes]


def with_unknown_fields(hashes):
    return [event | {"colour": {"of": ["sky"]}} for event in as_maps(hashes)]


@pytest.mark.parametrize("spell", [as_arrays, as_maps, with_unknown_fields])
def test_a_store_and_its_removal_work_in_every_spelling(gateway, a, spell):
    for form, hashes in HASHES.items():
        store, removal = spell(hashes)
        a.tell(gateway, store)
        assert gateway.hits(prompt(2)) == {"a": 32}, form
        assert a.tell(gateway, removal)["blocks"] == {}, form
        assert gateway.hits(prompt(2)) == {}, form


def test_senseless_messages_are_counted_and_the_next_batch_applies(start_gateway, bind):
    live, events = bind(zmq.XPUB)
    gateway = start_gateway({"name": "a", "model": "m", "events": events})
    live.recv()
    good = batch(stored([1], tokens(1), **group(0)))
    payloads = [
        batch(stored([], tokens(1), **group(0))),
        batch(stored([5], tokens(1), parent=5)),
        batch({"type": "BlockPolished", "block_hashes": [1]}),
        good[:-9],
        good,
    ]
    live.send_multipart([b"alone"])
    live.send_multipart([b"", b"\x00", good])
    for seq, payload in enumerate(payloads):
        live.send_multipart([b"any topic", seq.to_bytes(8), payload])
    pod = gateway.caught_up("a", len(payloads) - 1)
    assert (pod["ignored_events"], pod["malformed_batches"], pod["history"]) == (3, 3, "partial")
    assert (gateway.hits(prompt(1)), pod["blocks"]) == ({"a": 16}, {"GPU": 1})
    assert not live.poll(0), "it subscribed again"


@pytest.mark.parametrize("block_size", [8, 16])
def test_an_image_in_a_store_shorter_than_a_block_makes_no_match(gateway, a, block_size):
    a.cache(gateway, 2)
    short = stored([3], tokens(3)[32:40], 2, block_size, extra_keys=[[["cat", 2]]])
    a.tell(gateway, short)
    assert gateway.hits(prompt(3), mm=[{"hash": "cat", "offset": 34, "length": 4}]) == {"a": 32}
    assert gateway.hits(prompt(3)) == {"a": 32}


@pytest.mark.parametrize("topic", [[], [b"topic"]], ids=["up to 0.25", "from 0.26"])
def test_replay_replies_may_come_with_or_without_a_topic(start_gateway, bind, topic):
    (_, events), (router, replay) = bind(zmq.XPUB), bind(zmq.ROUTER)
    gateway = start_gateway({"name": "a", "model": "m", "events": events, "replay": replay})
    client, *request = router.recv_multipart()
    assert request == [b"", bytes(8)]
    router.send_multipart([client, b"", *topic, bytes(8), batch(stored([1], tokens(1)))])
    router.send_multipart([client, b"", *topic, b"\xff" * 8, b""])
    pod = gateway.caught_up("a", 0)
    assert (pod["history"], pod["malformed_batches"]) == ("complete", 0)
    assert gateway.hits(prompt(1)) == {"a": 16}


def padded(size, start):
    """A well-formed batch of just so many bytes, which stores one block."""

    def payload(padding):
        return batch(stored([start], tokens(1, start), padding=bytes(padding)))

    return payload(size - (len(payload(1 << 16)) - (1 << 16)))


def test_a_payload_over_the_limit_is_a_gap_and_events_go_on(gateway, a, caplog):
    gateway.caught_up("a", a.publisher.publish(padded(MAX_PAYLOAD, start=100)))
    assert gateway.hits(prompt(1, 100)) == {"a": 16}
    gateway.caught_up("a", a.publisher.publish(padded(MAX_PAYLOAD + 1, start=200)))
    assert [gateway.hits(prompt(1, start)) for start in (100, 200)] == [{}, {}]
    assert f"over the limit of {MAX_PAYLOAD} bytes" in caplog.text
    pod = a.cache(gateway, 3)
    assert (pod["malformed_batches"], pod["gaps"], pod["restarts"]) == (1, 1, 0)
    assert (pod["history"], pod["problem"], gateway.hits(prompt(3))) == ("partial", None, {"a": 48})


def test_a_gateway_that_joins_gets_past_such_a_payload(start_gateway, a):
    a.publish(stored([9], tokens(1, 100)))
    a.publisher.publish(padded(MAX_PAYLOAD + 1, start=200))
    seq = a.publish(stored([1], tokens(1)))
    gateway = start_gateway(a.config)
    assert gateway.caught_up("a", seq)["malformed_batches"] == 1
    assert [gateway.hits(prompt(1, start)) for start in (100, 1000)] == [{}, {"a": 16}]


@contextlib.contextmanager
def wrong_socket_type(port):
    with zmq.Context() as context, context.socket(zmq.REP) as wrong:
        wrong.bind(f"tcp://127.0.0.1:{port}")
        yield


@contextlib.contextmanager
def junk(port):
    class Babbler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                self.request.sendall(b"\xff" * 256)
                self.request.settimeout(5)
                self.request.makefile("rb").read()

    class Server(socketserver.TCPServer):
        allow_reuse_address = True

    with Server(("127.0.0.1", port), Babbler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.parametrize("intruder", [wrong_socket_type, junk])
def test_a_subscription_comes_back_after_something_else_had_the_port(
    gateway, a, restart, intruder, caplog
):
    a.cache(gateway, 1)
    a.publisher.close()
    with intruder(port_of(a.publisher.events)):
        problem = wait_until(lambda: gateway.pod("a")["problem"])
        assert f"{a.publisher.events} is not a ZMQ publisher" in problem
    restart(a)
    a.publisher.wait_for_subscriber()
    wait_until(lambda: gateway.pod("a")["restarts"])
    pod = a.cache(gateway, 2)
    assert (pod["subscribed"], pod["problem"], gateway.hits(prompt(2))) == (True, None, {"a": 32})
    assert caplog.text.count(problem) == 1


@pytest.mark.parametrize(
    "event",
    [
        stored([9], tokens(1), **group(64)),
        stored([9], tokens(1), **group(2**31 - 1)),
        stored([9], range(65_537), block_size=65_537, **group(1)),
    ],
    ids=["group 64", "the largest group", "block size"],
)
def test_an_event_past_a_limit_is_ignored_and_other_entries_stay(gateway, a, event):
    a.cache(gateway, 2, **group(0))
    a.tell(gateway, event)
    assert gateway.hits(prompt(3)) == {"a": 32}
    pod = a.tell(gateway, event, stored([3], tokens(3)[32:], parent=2, **group(0)))
    assert (pod["ignored_events"], pod["blocks"], pod["history"]) == (2, {"GPU": 3}, "complete")
    assert gateway.hits(prompt(3)) == {"a": 48}


def test_the_most_groups_and_the_largest_blocks_are_indexed(gateway, a, b):
    a.tell(gateway, *(stored([1], tokens(1), **group(idx)) for idx in range(64)))
    b.tell(gateway, stored([1], tokens(4096), block_size=65_536))
    assert [pod["blocks"] for pod in gateway.pods()] == [{"GPU": 64}, {"GPU": 1}]
    assert gateway.hits(prompt(4096)) == {"a": 16, "b": 65_536}
