"""Tells a gateway, through a pod's own /metrics, where the pod's tier is and how fast it is."""

import contextlib
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import zmq
from prometheus_client import Gauge

from ..config.addresses import TIER_PORT_METRIC
from ..decoder.tier_rates import DISK, POOL, QUEUE_METRIC, RATE_METRIC, REMOTE
from . import protocol as p
from .connection import Connection

INTERVAL_S = 1.0
_GAUGES = {  # each with its help and its labels
    TIER_PORT_METRIC: ("The ports of the cache tier that this pod uses, or 0", "socket", "host"),
    RATE_METRIC: ("How fast its tier gets KV from a medium, or 0", "medium", "tier_namespace"),
    QUEUE_METRIC: ("How long its tier's queued reads will take", "medium", "tier_namespace"),
}
_Sample = tuple[tuple[str, str, str], float]  # a gauge's name and labels, and its value


class PodGauges:
    """Keeps the gauges at the tier's figures while all of a pod's `engines` use it, else at 0.

    It asks the tier and not the engines, which report nothing while they are idle.
    """

    def __init__(self, gauge_class: type[Gauge], address: str, instance: str, engines: int) -> None:
        self._gauges = {
            name: gauge_class(
                name=name, documentation=about, labelnames=labels, multiprocess_mode="mostrecent"
            )
            for name, (about, *labels) in _GAUGES.items()
        }
        self._address, self._instance, self._engines = address, instance, engines
        self._shown: dict[tuple[str, str, str], float] = {}
        self._pulled_bytes = self._pull_faults = 0  # when those bytes were first seen
        self._closing = threading.Event()
        threading.Thread(target=self._run, name="kvfold-tier-gauges", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            with (
                contextlib.suppress(p.TierError, zmq.ZMQError),  # as when descriptors run out
                contextlib.closing(Connection(self._address)) as connection,
            ):
                while not self._closing.is_set():
                    self._show(dict(self._samples(connection.ask(p.GetStatus(), p.Status))))
                    self._closing.wait(INTERVAL_S)
            self._show({})
            self._closing.wait(INTERVAL_S)

    def _samples(self, status: p.Status) -> Iterator[_Sample]:
        own = [
            (namespace, client)
            for namespace in status.namespaces
            for client in namespace.clients
            if self._is_own(client.instance)
        ]
        clients = [client for _, client in own]
        if not self._has_all_engines(clients):
            return
        if self._has_all_engines(announced := [client for client in clients if client.events]):
            yield from _event_ports(announced[0])
        if status.pull:
            yield (TIER_PORT_METRIC, "pull", status.pull.host), status.pull.port
        namespace = own[0][0]
        loading = max(client.load_tokens_per_second for client in clients)
        yield (RATE_METRIC, POOL, namespace.namespace), loading
        if isinstance(status, p.StatusWithDisk):
            yield from _reading(DISK, status.disk, namespace)
        if status.pull and self._can_pull(status.pull):
            yield from _reading(REMOTE, status.pull, namespace)

    def _can_pull(self, pull: p.PullStatus) -> bool:
        """The rate outlasts a broken link and a dropped peer, and would draw requests to a miss."""
        faults = pull.counters.failed_reads + pull.counters.corrupt_reads
        if pull.counters.read_bytes != self._pulled_bytes:
            self._pulled_bytes, self._pull_faults = pull.counters.read_bytes, faults
        return pull.peers > 0 and faults <= self._pull_faults

    def _has_all_engines(self, clients: list[p.ClientStatus]) -> bool:
        schedulers = {client.instance for client in clients if client.rank is None}
        workers = {client.instance for client in clients if client.rank is not None}
        return len(schedulers & workers) >= max(1, self._engines)

    def _is_own(self, instance: str) -> bool:
        """vLLM adds `_dp` and the rank to the name of each data-parallel engine."""
        return instance == self._instance or instance.startswith(f"{self._instance}_dp")

    def _show(self, samples: dict[tuple[str, str, str], float]) -> None:
        # With several API servers, a sample cannot be removed.
        self._shown = dict.fromkeys(self._shown, 0.0) | samples
        for (name, *labels), value in self._shown.items():
            self._gauges[name].labels(*labels).set(value)


def _event_ports(client: p.ClientStatus) -> Iterator[_Sample]:
    for socket, endpoint in client.events._asdict().items() if client.events else ():
        parts = urlsplit(endpoint or "")
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            yield (TIER_PORT_METRIC, socket, parts.hostname), parts.port


def _reading(
    medium: str, source: p.DiskStatus | p.PullStatus, namespace: p.NamespaceStatus
) -> Iterator[_Sample]:
    if rate := source.read_bytes_per_second:
        yield (RATE_METRIC, medium, namespace.namespace), rate / max(1, namespace.bytes_per_token)
        yield (QUEUE_METRIC, medium, namespace.namespace), source.read_queue_bytes / rate
