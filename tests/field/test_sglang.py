"""SGLang pods, found through /server_info."""

from itertools import pairwise

import pytest

from tests.ports import free_ports
from tests.scripted import port_of
from tests.servers import wait_until
from tests.wire import batch, prompt, removed, stored, tokens

PAGES = [-(2**62), 2**62, -3]  # its hashes are signed


@pytest.fixture
def two_ranks(start_publisher):
    """Publishers on neighbouring ports."""
    ports = free_ports(20)
    pairs = [port for port in ports[::2] if port + 1 in ports]
    ends = [[f"tcp://127.0.0.1:{port + rank}" for port in pairs[:2]] for rank in (0, 1)]
    return [start_publisher(events=events, replay=replay) for events, replay in ends]


def become_sglang(pod, publisher, **fields):
    del pod.pages["/kv_event_sources"]
    kv_events = publisher and {
        "endpoint_host": "*",
        "endpoint_port_base": port_of(publisher.events),
        "replay_endpoint_port_base": port_of(publisher.replay),
        "topic": "",
        "block_size": 16,
        "dp_size": 1,
        **fields,
    }
    pod.pages["/server_info"] = {"version": "1.0.1", "kv_events": kv_events}


def test_a_url_is_all_that_it_needs_and_its_host_tier_counts(start_gateway, a):
    become_sglang(a, a.publisher)
    a.publish(stored(PAGES, tokens(3), medium="GPU"))
    gateway = start_gateway(a.config)
    pod = gateway.caught_up("a", 0)
    assert (pod["events"], pod["history"], pod["problem"]) == (a.publisher.events, "complete", None)
    a.publisher.wait_for_subscriber()
    a.tell(gateway, stored(PAGES, tokens(3), medium="CPU_PINNED"), removed(PAGES[1:], medium="GPU"))
    assert gateway.score(prompt(3))["pods"][0]["by_medium"] == {"GPU": 16, "CPU": 32}
    assert gateway.complete(prompt(3)) == ("a", 48)


@pytest.mark.parametrize(
    "event",
    [
        ["BlockStored", PAGES, None, [5, 6, 7], 1, None, "GPU", {"cache_salt": "mine"}],
        stored(PAGES, [5, 6, 7], block_size=1, medium="GPU", cache_salt="mine"),
    ],
    ids=["up to 0.5.19", "from 0.5.20"],
)
def test_salted_pages_of_one_token_match_without_a_replay_socket(start_gateway, a, event):
    become_sglang(a, a.publisher, block_size=1, replay_endpoint_port_base=None)
    gateway = start_gateway(a.config)
    a.publisher.wait_for_subscriber()
    a.tell(gateway, event)
    assert gateway.hits([5, 6, 7, 8], cache_salt="mine") == {"a": 3}
    assert gateway.hits([5, 6, 7, 8]) == {}


def test_each_rank_is_followed_on_its_own_ports(start_gateway, a, two_ranks):
    become_sglang(a, two_ranks[0], dp_size=2)
    for rank, publisher in enumerate(two_ranks):
        publisher.publish(batch(stored(PAGES, tokens(3, start=rank), medium="GPU"), dp_rank=rank))
    gateway = start_gateway(a.config)
    wait_until(lambda: [pod["last_seq"] for pod in gateway.pods()] == [0, 0])
    assert [pod["events"] for pod in gateway.pods()] == [each.events for each in two_ranks]
    assert [gateway.complete(prompt(3, start=rank)) for rank in (1, 0)] == [("a", 48)] * 2
    assert [request.headers["x-data-parallel-rank"] for request, _ in a.requests] == ["1", "0"]


def test_with_its_events_off_it_is_served_and_says_what_to_do(start_gateway, a):
    become_sglang(a, None)
    gateway = start_gateway(a.config)
    assert "--kv-events-config" in gateway.pod("a")["problem"]
    assert gateway.complete(prompt(1)) == ("a", 0)


def test_an_adapter_is_asked_for_after_its_base(start_gateway, a):
    become_sglang(a, a.publisher)
    a.pages["/v1/models"] = {"data": [{"id": "m"}, {"id": "sql", "parent": "m"}]}
    gateway = start_gateway(a.config)
    a.publisher.wait_for_subscriber()
    a.tell(gateway, stored(PAGES, tokens(3), lora_name="sql"))
    assert [gateway.complete(prompt(3), model=name)[1] for name in ("m:sql", "m")] == [48, 0]
    assert gateway.post("/v1/completions", json={"model": "other:sql"}).status_code == 404


@pytest.mark.parametrize("is_paired", [False, True], ids=["plain", "EAGLE"])
def test_a_block_with_an_images_wide_ids_only_fails_to_match(gateway, a, is_paired):
    def spelled(ids):
        return list(pairwise([*ids, 7])) if is_paired else ids

    pad = 1_000_000 + (1 << 61)
    a.tell(gateway, stored([9], spelled(tokens(1, 5000))))
    with_image = [*tokens(2), *[pad] * 16]
    pod = a.tell(gateway, removed([9]), stored(PAGES, spelled(with_image)))
    assert (pod["history"], pod["malformed_batches"], pod["blocks"]) == ("complete", 0, {"GPU": 3})
    assert gateway.hits([*prompt(1, 5000), 7]) == {}
    for guess in (pad % 2**32, 2**32 - 1, 0):  # under EAGLE, the second block looks ahead to it
        assert gateway.hits([*tokens(2), *[guess] * 16, 7, 7]) == {"a": 16 if is_paired else 32}
