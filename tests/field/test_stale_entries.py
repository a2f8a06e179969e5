"""An entry lasts as long as the engine's block, or until the engine says otherwise."""

import pytest

from kvfold.indexer.events import subscriber
from tests.servers import wait_until
from tests.wire import CLEARED, prompt, removed, stored, tokens


def test_a_removal_touches_only_that_pods_block(gateway, a, b):
    a.cache(gateway, 2)
    b.cache(gateway, 2)
    before = a.tell(gateway, removed([2]))
    assert gateway.hits(prompt(2)) == {"a": 16, "b": 32}
    assert a.tell(gateway, removed([404, 2])) == before | {
        "last_seq": 2,
        "received_events": 3,
        "removed_blocks": 3,
    }
    assert gateway.hits(prompt(2)) == {"a": 16, "b": 32}


def test_a_clear_empties_one_pod_for_every_adapter(gateway, a, b):
    def hits():
        return [gateway.hits(prompt(2), lora_name=name) for name in (None, "sql")]

    for pod in (a, b):
        adapted = stored([3, 4], tokens(2), lora_name="sql", extra_keys=[["sql"]] * 2)
        pod.tell(gateway, stored([1, 2], tokens(2)), adapted)
    assert hits() == [{"a": 32, "b": 32}] * 2
    cleared = a.tell(gateway, CLEARED)
    assert (cleared["healthy"], cleared["blocks"]) == (True, {})
    assert hits() == [{"b": 32}] * 2


def test_a_reset_that_was_never_announced_shows_in_the_next_reply(gateway, a, b):
    a.cache(gateway, 64)
    b.cache(gateway, 2)
    a.report(0)
    assert gateway.complete(prompt(64)) == ("a", 1024)
    assert gateway.checks("a", 1)["over"] == 1
    wait_until(lambda: gateway.hits(prompt(64)) == {"b": 32})
    assert gateway.complete(prompt(64)) == ("b", 32)


def test_the_last_batch_of_an_idle_pod_is_fetched_if_it_was_lost(start_gateway, a, b, monkeypatch):
    monkeypatch.setattr(subscriber, "IDLE_S", 0.05)
    gateway = start_gateway(a.config, b.config)
    for pod in (a, b):
        pod.publisher.wait_for_subscriber()
        pod.cache(gateway, 2)
    for pod, block in ((a, 2), (b, 2), (a, 1)):
        entry = gateway.caught_up(pod.name, pod.publish(removed([block]), lose=True))
        assert (entry["history"], entry["gaps"], entry["restarts"]) == ("complete", 0, 0)
    assert gateway.hits(prompt(2)) == {"b": 16}


def test_a_block_stored_twice_stays_until_its_second_removal(gateway, a):
    a.cache(gateway, 1)
    a.cache(gateway, 1)
    a.tell(gateway, removed([1]))
    assert gateway.hits(prompt(1)) == {"a": 16}
    a.tell(gateway, removed([1]))
    assert gateway.hits(prompt(1)) == {}


@pytest.mark.parametrize("end", ["a contradiction", "the cap"])
def test_a_block_announced_more_often_than_removed_still_goes(start_gateway, a, end):
    gateway = start_gateway(a.config, max_blocks_per_pod=16)
    for _ in range(3):
        a.cache(gateway, 1)
    a.tell(gateway, removed([1]))
    assert gateway.hits(prompt(1)) == {"a": 16}
    if end == "the cap":
        assert a.tell(gateway, stored(range(2, 18), tokens(16, start=0)))["dropped_blocks"]
    else:
        a.report(0)
        gateway.complete(prompt(1))
    wait_until(lambda: gateway.hits(prompt(1)) == {})
