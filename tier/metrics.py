"""Exports the server's status to Prometheus."""

from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from .protocol import Status

_COUNTERS = {
    "lookups": "Lookups",
    "lookup_tokens": "Tokens looked up",
    "hit_tokens": "Tokens that lookups found",
    "stored_bytes": "Bytes of committed stores",
    "retrieved_bytes": "Bytes of committed retrieves",
    "evicted_chunks": "Chunks evicted to make room",
    "short_stores": "Stores cut short, for want of room or of their prefix",
    "missed_retrieves": "Retrieves of a chunk that had gone since its lookup",
    "expired_leases": "Leases that ran out before their commit",
    "refused_messages": "Messages answered with an error",
}


class TierCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, text, value in (
            ("size_bytes", "The pool's size", status.size_bytes),
            ("used_bytes", "Bytes stored or reserved", status.used_bytes),
            ("leases", "Copies under way", status.leases),
            ("namespaces", "Namespaces with chunks or clients", len(status.namespaces)),
            ("chunks", "Chunks held", sum(each.chunks for each in status.namespaces)),
        ):
            yield GaugeMetricFamily(f"kvfold_tier_{name}", text, value)
        clients = GaugeMetricFamily("kvfold_tier_clients", "Clients", labels=["transport"])
        counts = Counter(client.transport for each in status.namespaces for client in each.clients)
        for transport in ("shm", "inline", "none"):
            clients.add_metric([transport], counts[transport])
        yield clients
        for name, value in msgspec.structs.asdict(status.counters).items():
            yield CounterMetricFamily(f"kvfold_tier_{name}", _COUNTERS[name], value)
