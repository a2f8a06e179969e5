import pytest
import zmq

from kvfold.indexer import PrefixIndex, Subscriber
from tests.servers import wait_until
from tests.wire import batch, prompt, removed, stored, tokens


@pytest.fixture
def index():
    return PrefixIndex()


@pytest.fixture
def subscriber(index):
    subscriber = Subscriber(index)
    yield subscriber
    subscriber.close()


@pytest.fixture
def follow(index, subscriber):
    def follow(events, replay=None):
        return subscriber.subscribe(index.add_pod("a", "m"), events, replay)

    return follow


@pytest.fixture
def bind(stack):
    context = stack.enter_context(zmq.Context())

    def bind(kind):
        socket = stack.enter_context(context.socket(kind))
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.bind("tcp://127.0.0.1:0")
        return socket, socket.last_endpoint.decode()

    return bind


def reach(feed, seq, history="complete"):
    wait_until(lambda: (feed.stream.last_seq, feed.stream.history) == (seq, history))


def hit(index, ids):
    return sum(hit.hit_tokens for hit in index.score("m", ids))


def test_what_came_before_joining_and_in_a_gap_is_replayed(index, follow, start_publisher):
    pod = start_publisher()
    pod.publish(batch(stored([1, 2, 3], tokens(3))))
    feed = follow(pod.events, pod.replay)
    reach(feed, 0)
    assert hit(index, prompt(3)) == 48
    pod.wait_for_subscriber()
    pod.publish(batch(removed([3])), lose=True)
    reach(feed, pod.publish(batch()))
    assert hit(index, prompt(3)) == 32


def test_a_long_history_is_replayed_whole(follow, start_publisher):
    pod = start_publisher()
    for seq in range(10_000):
        pod.publish(batch(stored([seq], tokens(1, start=seq))))
    feed = follow(pod.events, pod.replay)
    reach(feed, 9999)
    assert feed.stream.cache.blocks == {"GPU": 10_000}


@pytest.mark.parametrize("topic", [[], [b"topic"]], ids=["up to 0.25", "from 0.26"])
def test_replies_may_come_with_or_without_a_topic(index, follow, bind, topic):
    (_, events), (router, replay) = bind(zmq.XPUB), bind(zmq.ROUTER)
    feed = follow(events, replay)
    client, *request = router.recv_multipart()
    assert request == [b"", bytes(8)]
    router.send_multipart([client, b"", *topic, bytes(8), batch(stored([1], tokens(1)))])
    router.send_multipart([client, b"", *topic, b"\xff" * 8, b""])
    reach(feed, 0)
    assert hit(index, prompt(1)) == 16


def test_a_silent_replay_socket_only_delays_live_events(index, follow, bind, start_publisher):
    pod, (_, silent) = start_publisher(), bind(zmq.ROUTER)
    pod.publish(batch(), lose=True)
    feed = follow(pod.events, silent)
    pod.wait_for_subscriber()
    reach(feed, pod.publish(batch(stored([1], tokens(1)))), "partial")
    assert hit(index, prompt(1)) == 16


def test_bad_frames_are_counted_and_the_next_batch_applies(index, follow, bind):
    live, events = bind(zmq.XPUB)
    feed = follow(events)
    live.recv()
    good = batch(stored([1], tokens(1)))
    for frames in ([b"alone"], [b"", b"\x00", good], [b"", bytes(8), good[:-9]]):
        live.send_multipart(frames)
    live.send_multipart([b"any topic", (1).to_bytes(8), good])
    reach(feed, 1, "partial")
    assert (feed.stream.malformed_batches, hit(index, prompt(1))) == (3, 16)


def test_a_restart_at_the_same_address_replaces_the_entries(index, follow, start_publisher):
    old = start_publisher()
    old.publish(batch(stored([1], tokens(1))))
    feed = follow(old.events, old.replay)
    reach(feed, 0)
    old.close()
    ports = [int(endpoint.rpartition(":")[2]) for endpoint in (old.events, old.replay)]
    new = start_publisher(events_port=ports[0], replay_port=ports[1])
    new.publish(batch(stored([1], tokens(1, start=0))))
    reach(feed, new.publish(batch()))
    assert (hit(index, prompt(1)), hit(index, prompt(1, start=0))) == (0, 16)


def test_many_pods_come_and_go(index, subscriber, follow, start_publisher):
    pod = start_publisher()
    pod.publish(batch(stored([1], tokens(1))))
    for _ in range(3):
        feeds = [follow(pod.events, pod.replay) for _ in range(70)]
        for feed in feeds:
            reach(feed, 0)
        assert len(index.score("m", prompt(1))) == 70
        for feed in feeds:
            subscriber.unsubscribe(feed)
        wait_until(lambda: not index.score("m", prompt(1)))
