"""How often pods are probed."""

import asyncio

import pytest

from kvfold.router.engines.client import EngineClient
from kvfold.router.fleet import prober
from kvfold.router.fleet.stalls import Stalls
from tests.proxying import (
    COMPLETION,
    answer,
    complete,
    count_calls,
    gauges,
    never_answer,
    routed,
    send_and_stay,
)
from tests.servers import wait_until


@pytest.fixture
def gateway(start_gateway, a, b, monkeypatch):
    """Of two pods that count as so many that neither's turn comes again."""
    monkeypatch.setattr(prober, "PROBE_INTERVAL_S", 0.01)
    monkeypatch.setattr(prober.random, "randrange", lambda *_: 10**9)
    return start_gateway(a.config, b.config)


def test_only_a_pod_with_open_requests_is_probed_out_of_turn(gateway, stack, a, b):
    probed, idle = count_calls(a, "/health"), count_calls(b, "/health")
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 4)
    a.reply = never_answer
    send_and_stay(stack, gateway, COMPLETION)
    probed(20)
    assert idle.calls == []


def test_a_pod_that_misses_a_probe_gets_its_second_at_once(gateway, stack, a, b):
    async def fail(request):
        client.close()
        await asyncio.to_thread(wait_until, lambda: a.running == 0)
        return await answer(503)(request)

    a.publisher.wait_for_subscriber()
    a.cache(gateway, 4)
    a.reply = never_answer
    client = send_and_stay(stack, gateway, COMPLETION)
    wait_until(lambda: a.running)
    a.pages["/health"] = fail
    wait_until(lambda: not gateway.pod("a")["healthy"])
    assert routed(complete(gateway)) == ("b", 0)


@pytest.mark.parametrize(
    ("owner", "name"), [(EngineClient, "check_health"), (prober, "loads_by_rank"), (Stalls, "tick")]
)
def test_probing_goes_on_after_an_unexpected_error(start_gateway, a, monkeypatch, owner, name):
    def fail_once(*_):
        monkeypatch.setattr(owner, name, usual)
        raise KeyError(name)

    monkeypatch.setattr(prober, "PROBE_INTERVAL_S", 0.01)
    monkeypatch.setattr(prober, "DESCRIBE_INTERVAL_S", 0.01)
    a.pages["/metrics"], usual = gauges(), getattr(owner, name)
    probed, read = count_calls(a, "/health"), count_calls(a, "/metrics")
    start_gateway(a.config)
    monkeypatch.setattr(owner, name, fail_once)
    wait_until(lambda: getattr(owner, name) is usual)
    probed(5)
    read(5)
