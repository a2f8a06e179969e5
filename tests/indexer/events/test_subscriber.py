import time
from contextlib import closing

import pytest
import zmq

from kvfold.config import Settings
from kvfold.config.addresses import Endpoints
from kvfold.indexer.events.subscriber import Subscriber
from kvfold.indexer.events.wire import END_OF_REPLAY
from kvfold.indexer.service.indexer import Indexer
from tests.servers import wait_until
from tests.wire import batch, prompt, stored, tokens


@pytest.fixture
def indexer():
    with closing(Indexer(Settings(), Subscriber())) as indexer:
        yield indexer


@pytest.fixture
def follow(indexer):
    return lambda *endpoints: indexer.follow("a", 0, "m", Endpoints(*endpoints)).subscription


def reach(subscription, seq, history="complete"):
    wait_until(
        lambda: (subscription.sequencer.last_seq, subscription.sequencer.history) == (seq, history)
    )


def hit(indexer, ids):
    return sum(hit.hit_tokens for hit in indexer.lookup("m", ids))


def test_a_long_history_is_replayed_whole(follow, start_publisher):
    pod = start_publisher()
    for seq in range(10_000):
        pod.publish(batch(stored([seq], tokens(1, start=seq))))
    subscription = follow(pod.events, pod.replay)
    reach(subscription, 9999)
    assert subscription.sequencer.cache.blocks == {"GPU": 10_000}


def test_a_silent_replay_socket_only_delays_live_events(indexer, follow, bind, start_publisher):
    pod, (_, silent) = start_publisher(), bind(zmq.ROUTER)
    pod.publish(batch(), lose=True)
    subscription = follow(pod.events, silent)
    pod.wait_for_subscriber()
    reach(subscription, pod.publish(batch(stored([1], tokens(1)))), "partial")
    assert hit(indexer, prompt(1)) == 16


def test_many_pods_come_and_go(indexer, start_publisher):
    pod = start_publisher()
    pod.publish(batch(stored([1], tokens(1))))
    for _ in range(3):
        pods = [indexer.follow("a", 0, "m", Endpoints(pod.events, pod.replay)) for _ in range(70)]
        for followed in pods:
            reach(followed.subscription, 0)
        assert len(indexer.lookup("m", prompt(1))) == 70
        for followed in pods:
            indexer.unfollow(followed)
        wait_until(lambda: not indexer.lookup("m", prompt(1)))


def test_a_backlog_of_many_bursts_is_read_to_its_end(follow, start_publisher):
    pod = start_publisher()
    subscription = follow(pod.events)
    pod.wait_for_subscriber()
    with subscription.sequencer.cache._writing:
        for seq in range(900):
            pod.publish(batch(stored([seq], tokens(1, start=seq), padding=bytes(4 * seq))))
    reach(subscription, 899)
    assert (subscription.sequencer.cache.blocks, subscription.sequencer.arrivals) == (
        {"GPU": 900},
        900,
    )


def test_a_replay_that_comes_during_other_work_is_read_without_pauses(
    monkeypatch, follow, bind, start_publisher
):
    monkeypatch.setattr("kvfold.indexer.events.subscriber.TICK_S", 60)
    pod, other, (replay, endpoint) = start_publisher(), start_publisher(), bind(zmq.ROUTER)
    busy = follow(other.events)
    other.wait_for_subscriber()
    subscription = follow(pod.events, endpoint)
    client, *_ = replay.recv_multipart()
    with busy.sequencer.cache._writing:
        other.publish(batch())
        wait_until(lambda: busy.sequencer.arrivals)
        for seq in range(900):
            replay.send_multipart([client, b"", seq.to_bytes(8), batch()])
        replay.send_multipart([client, b"", END_OF_REPLAY, b""])
        time.sleep(0.2)  # nothing tells when it has all arrived
    wait_until(lambda: subscription.sequencer.last_seq == 899)
