"""A real gateway learns a real tier from the gauge that the connector keeps in a pod's /metrics."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path

import httpx
import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from kvfold.decoder.log import read_log
from kvfold.replay.log.player import Player
from kvfold.router.engines.tier import reported_rates, tier_samples
from kvfold.tier.client import Client
from kvfold.tier.pod_gauges import PodGauges
from tests.field.test_discovery_and_replicas import described
from tests.proxying import text_page
from tests.scripted import port_of
from tests.servers import wait_until
from tests.tier.plain import plain_tier
from tests.tier.rig import namespace, text
from tests.wire import stored

HOST = "127.0.0.1"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("kvfold.router.fleet.prober.PROBE_INTERVAL_S", 0.05)
    monkeypatch.setattr("kvfold.router.fleet.prober.DESCRIBE_INTERVAL_S", 0.2)  # after a 404
    monkeypatch.setattr("kvfold.tier.pod_gauges.INTERVAL_S", 0.05)


@pytest.fixture
def tier(stack, tmp_path_factory):
    return stack.enter_context(plain_tier(tmp_path_factory.mktemp("t")))


@pytest.fixture
def connect(stack, tier, start_engine):
    """Gives a pod the connector's three parts, and returns its workers. They are named "engine"."""

    def connect(pod, instance="engine", engines=1):
        workers, registry = start_engine(tier, events_host=HOST), CollectorRegistry()
        scheduler = Client(tier.address, "engine", namespace(), events_host=HOST)
        gauge = PodGauges(partial(Gauge, registry=registry), tier.address, instance, engines)
        for each in (scheduler, gauge):
            stack.enter_context(contextlib.closing(each))

        async def page(request):
            return web.Response(body=generate_latest(registry))

        pod.pages["/metrics"] = page
        return workers

    return connect


def naming(host, events):
    sample = f'vllm:kvfold_tier_port{{host="{host}",socket="events"}} {port_of(events)}.0\n'
    return text_page(sample)


def test_only_a_pod_that_uses_the_tier_gets_its_hits(connect, start_gateway, start_pod, a, b):
    prompt, mute, halved = text(1), start_pod("mute"), start_pod("halved")
    del mute.pages["/kv_event_sources"]
    gateway = start_gateway(*(pod.config for pod in (a, b, mute, halved)))
    a.tell(gateway, stored([1], prompt.tokens[:16]))
    connect(b, instance="eng")  # whose connector is off
    connect(halved, engines=2)  # of which one is
    assert connect(a).store(prompt)
    connect(mute)
    wait_until(lambda: gateway.hits(prompt.tokens) == {"a": 128, "mute": 128})
    assert gateway.score(prompt.tokens)["pods"][0]["by_medium"] == {"GPU": 16, "CPU": 112}
    assert [pod["name"] for pod in gateway.pods() if pod["tier"]] == ["a", "mute"]


def test_a_pod_s_metrics_give_the_rate_at_which_it_loads(connect, a):
    def rates():
        samples = tier_samples(httpx.get(f"{a.url}/metrics", trust_env=False).content)
        return reported_rates(samples)

    workers, prompt = connect(a), text(1, chunks=10)
    assert workers.store(prompt)
    assert wait_until(rates) == ({}, namespace().digest, None)
    assert all(workers.load(prompt) for _ in range(2))  # as one could be a stall
    assert list(wait_until(lambda: rates().by_medium)) == ["CPU"]
    workers.close()
    wait_until(lambda: not rates().by_medium)


def test_a_pod_that_leaves_loses_its_credit_and_a_recording_agrees(
    connect, run_gateway, a, tmp_path
):
    prompt, live = text(1), []
    with run_gateway(a.config, record=tmp_path / "log") as gateway:
        live.append(gateway.score(prompt.tokens))
        workers = connect(a)
        assert workers.store(prompt)
        wait_until(lambda: (gateway.pod("a")["tier"] or {}).get("blocks") == 12)
        a.tell(gateway)  # so that the subscriber has gone on
        live.append(gateway.score(prompt.tokens))
        workers.close()
        wait_until(lambda: gateway.pod("a")["tier"] is None)
        a.tell(gateway)
        live.append(gateway.score(prompt.tokens))
    assert [reply["pods"][0]["hit_tokens"] for reply in live] == [0, 128, 0]
    replayed = Player().play(read_log(tmp_path / "log"))
    assert [reply["pods"] for reply in replayed] == [reply["pods"] for reply in live]


def test_a_tier_that_restarts_is_found_at_its_new_ports(tier, connect, start_gateway, a):
    gateway, workers = start_gateway(a.config), connect(a)
    assert workers.store(text(1))
    wait_until(lambda: gateway.hits(text(1).tokens))
    tier.kill()
    tier.start()
    wait_until(lambda: workers.store(text(2)))
    wait_until(lambda: gateway.hits(text(2).tokens) == {"a": 128})
    assert gateway.hits(text(1).tokens) == {}


def test_a_tier_is_dropped_once_no_pod_names_it(start_gateway, start_publisher, a, b):
    events = start_publisher().events
    a.pages["/metrics"] = b.pages["/metrics"] = naming("0.0.0.0", events)
    gateway = start_gateway(a.config, b.config)
    wait_until(lambda: all(pod["tier"] and pod["tier"]["subscribed"] for pod in gateway.pods()))
    a.pages["/metrics"] = text_page("")
    wait_until(lambda: gateway.pod("a")["tier"] is None)
    assert connections_to(events) == 1
    assert gateway.delete("/kv/v1/pods/b").is_success
    wait_until(lambda: connections_to(events) == 0)


def test_a_pod_whose_metrics_are_gone_loses_its_tier(start_gateway, start_publisher, a):
    a.pages["/metrics"] = naming(HOST, start_publisher().events)
    gateway = start_gateway(a.config)
    wait_until(lambda: gateway.pod("a")["tier"])
    del a.pages["/metrics"]
    wait_until(lambda: gateway.pod("a")["tier"] is None)


def connections_to(endpoint):
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in lines_of(table)]
    return sum(row[2].endswith(f":{port_of(endpoint):04X}") and row[3] == "01" for row in rows)


def lines_of(table):
    return table.read_text().splitlines()[1:]


def test_the_settings_win_and_another_host_is_refused(start_gateway, start_publisher, a, b):
    named, other = start_publisher().events, start_publisher().events
    a.pages["/metrics"], b.pages["/metrics"] = naming(HOST, other), naming("elsewhere", other)
    gateway = start_gateway(a.config | {"tier": named}, b.config)
    problem = wait_until(lambda: gateway.pod("b")["problem"])
    assert "on elsewhere, which is not the pod's host; set this pod's `tier`" in problem
    assert (gateway.pod("a")["tier"]["events"], gateway.pod("b")["tier"]) == (named, None)
    b.pages["/metrics"] = text_page("")
    wait_until(lambda: gateway.pod("b")["problem"] is None)
    assert gateway.pod("a")["tier"]["events"] == named


def test_on_kubernetes_a_tier_is_on_the_pod_s_node(start_gateway, start_publisher, a, b):
    """`b` plays the API server."""
    events = start_publisher(events="tcp://127.0.0.2:0").events
    a.pages["/metrics"], pod = naming("0.0.0.0", events), described(a)
    pod["status"]["hostIP"] = "127.0.0.2"

    async def pods(request):
        if "watch" in request.query:
            await asyncio.sleep(300)
        return web.json_response({"metadata": {"resourceVersion": "7"}, "items": [pod]})

    b.pages["/api/v1/namespaces/n/pods"] = pods
    gateway = start_gateway(k8s_selector="app=vllm", k8s_namespace="n", k8s_api_url=b.url)
    wait_until(lambda: any(each["tier"] and each["tier"]["subscribed"] for each in gateway.pods()))
    assert gateway.pod("a")["tier"]["events"] == events
