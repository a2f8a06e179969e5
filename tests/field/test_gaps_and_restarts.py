"""Lost batches, restarted pods, and a gateway that comes late."""

from tests.servers import wait_until
from tests.wire import prompt, removed, stored, tokens

OTHER = 5000  # the first token of another prompt
BATCHES = [
    stored([1, 2, 3], tokens(3)),
    stored([11], tokens(1, OTHER)),
    removed([3]),
    stored([12], tokens(2, OTHER)[16:], parent=11),
    stored([21], tokens(1, start=0)),
]


def publish_batches(gateway, pod, lost=()):
    for seq, event in enumerate(BATCHES):
        pod.publish(event, lose=seq in lost)
        if seq not in lost:
            entry = gateway.caught_up(pod.name, seq)
    return entry


def test_a_gap_is_filled_from_the_replay_socket_and_nothing_applies_twice(gateway, a, b):
    for pod in (publish_batches(gateway, a, lost=(2, 3)), publish_batches(gateway, b)):
        assert (pod["history"], pod["gaps"], pod["blocks"]) == ("complete", 0, {"GPU": 5})
    for start, hit in [(1000, 32), (OTHER, 32), (0, 16)]:
        assert gateway.hits(prompt(3, start)) == {"a": hit, "b": hit}


def test_a_gap_with_no_replay_socket_is_shown_and_serving_goes_on(start_gateway, a, caplog):
    gateway = start_gateway(a.config | {"events": a.publisher.events})
    a.publisher.wait_for_subscriber()
    pod = publish_batches(gateway, a, lost=(2, 3))
    assert (pod["history"], pod["gaps"]) == ("partial", 1)
    assert "batches 2 to 3" in caplog.text
    assert [gateway.complete(prompt(3, start)) for start in (1000, 0)] == [("a", 0), ("a", 16)]


def test_a_restart_at_the_same_address_replaces_the_entries(gateway, a, restart):
    for _ in range(900):
        a.publish()
    assert a.cache(gateway, 2)["last_seq"] == 900
    restart(a)
    pod = a.tell(gateway, stored([1], tokens(1, OTHER)))
    assert (pod["last_seq"], pod["restarts"], pod["history"]) == (0, 1, "complete")
    assert [gateway.hits(prompt(2, start)) for start in (1000, OTHER)] == [{}, {"a": 16}]


def test_a_late_gateway_regains_a_system_prompt_that_it_never_heard_of(start_gateway, start_pod, b):
    system, a = tokens(4), start_pod("a", buffer_steps=2)
    a.publish(stored([1, 2, 3, 4], system))
    a.publish(stored([5, 6], tokens(2, start=100), parent=4))
    a.publish(stored([11], tokens(1, OTHER)))
    gateway = start_gateway(a.config, b.config)
    pod = gateway.caught_up("a", 2)
    assert (pod["history"], pod["orphans"]) == ("partial", 2)
    assert gateway.hits(prompt(1, OTHER)) == {"a": 16}
    assert gateway.hits(prompt(2, start=100)) == gateway.hits(prompt(4)) == {}

    a.publisher.wait_for_subscriber()
    a.report(64, stored([7, 8], tokens(2, start=200), parent=4))
    assert gateway.complete(system + prompt(2, start=200)) == ("a", 0)
    wait_until(lambda: gateway.hits(system + prompt(2, start=200)) == {"a": 96})
    a.report(64)
    assert {gateway.complete(system + prompt(2, start)) for start in (300, 400)} == {("a", 64)}
    assert gateway.hits(prompt(2, start=200)) == {}
