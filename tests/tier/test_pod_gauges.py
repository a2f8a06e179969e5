"""What a gateway reads of a tier's pulls in a pod's /metrics."""

import contextlib
from functools import partial
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from kvfold.router.engines.tier import reported_rates, tier_samples
from kvfold.tier import pod_gauges
from kvfold.tier import protocol as p
from tests.servers import wait_until


def test_pulls_have_no_rate_while_they_fail_or_no_peer_is_known(monkeypatch):
    clients = [p.ClientStatus("engine", None, "none"), p.ClientStatus("engine", 0, "shm")]
    spaces = [p.NamespaceStatus("ab", "m", 16, 0, clients, bytes_per_token=10)]
    status, registry = p.Status(0, 0, 0, spaces, p.Counters()), CollectorRegistry()
    tier = SimpleNamespace(ask=lambda *_: status, close=lambda: None)
    monkeypatch.setattr(pod_gauges, "Connection", lambda _: tier)
    monkeypatch.setattr(pod_gauges, "INTERVAL_S", 0.01)

    def shows(rates):
        found = reported_rates(tier_samples(generate_latest(registry)))
        return found == (rates, "ab", "127.0.0.1:5700")

    gauges = pod_gauges.PodGauges(partial(Gauge, registry=registry), "", "engine", 1)
    with contextlib.closing(gauges):
        works = {"REMOTE": (100, 0.5)}
        steps = (1, 64, 0, works), (1, 64, 1, {}), (1, 128, 1, works), (0, 128, 1, {})
        for peers, read, failed, rates in steps:
            counters = p.PullCounters(read_bytes=read, failed_reads=failed)
            status.pull = p.PullStatus("127.0.0.1", 5700, 1000, 500, peers, counters)
            wait_until(partial(shows, rates))
