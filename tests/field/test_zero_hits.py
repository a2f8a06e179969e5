"""A fleet that would get no hits either gets them after all, or says why not."""

from tests.servers import wait_until
from tests.wire import prompt, stored, tokens


def test_each_pods_block_size_is_learned_from_its_events(gateway, a, b):
    a.cache(gateway, 140)
    b.tell(gateway, stored([1], tokens(131), block_size=2096))
    assert gateway.hits(prompt(140)) == {"a": 2240, "b": 2096}


def test_a_declared_block_size_that_is_wrong_is_logged_with_both_numbers(start_gateway, a, caplog):
    a.publish(stored([1, 2], tokens(2)))
    gateway = start_gateway(a.config | {"groups": [{"block_size": 2096}]})
    gateway.caught_up("a", 0)
    (error,) = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert {"a:", "2096,", "16"} <= set(error.split())
    assert error == f"pod a: {gateway.pod('a')['problem']}"
    assert gateway.hits(prompt(2)) == {"a": 32}


def test_pods_that_hash_differently_match_the_same_prompt(gateway, a, b):
    a.tell(gateway, stored([11, 12, 13, 14], tokens(4)))
    b.tell(gateway, stored([bytes([n]) * 32 for n in range(4)], tokens(4)))
    assert gateway.hits(prompt(4)) == {"a": 64, "b": 64}


def test_a_busy_pod_without_events_is_called_silent_and_an_idle_one_is_not(
    start_gateway, start_publisher, a, b, caplog
):
    wrong_port = start_publisher()
    b.pages["/v1/models"] = {"data": [{"id": "unused"}]}
    gateway = start_gateway(a.config | {"events": wrong_port.events}, b.config)
    assert {gateway.complete(prompt(8, start=n)) for n in range(50)} == {("a", 0)}
    wait_until(lambda: [pod["history"] for pod in gateway.pods()] == ["silent", "complete"])
    assert caplog.text.count("no event has come") == 1
    assert "pod a: no event has come" in caplog.text
    assert wrong_port.events in gateway.pod("a")["problem"]

    wrong_port.wait_for_subscriber()
    a.publisher = wrong_port
    assert a.cache(gateway, 1)["history"] == "complete"


def test_prompts_that_need_not_cause_a_store_raise_no_alarm(start_gateway, a):
    gateway = start_gateway(a.config)
    a.cache(gateway, 8)
    for n in range(20):
        gateway.complete([n] * 10)
        gateway.complete([*prompt(8), n])
    gateway.checks("a", 40)
    assert gateway.pod("a")["history"] == "complete"
