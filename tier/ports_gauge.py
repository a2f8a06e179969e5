"""Tells a gateway, through a pod's own /metrics, where the pod's tier publishes its events."""

import contextlib
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import zmq
from prometheus_client import Gauge

from ..config.addresses import TIER_PORT_METRIC, Endpoints
from . import protocol as p
from .connection import Connection

INTERVAL_S = 1.0


class PortsGauge:
    """Keeps the gauge at the tier's ports while all of a pod's `engines` use the tier, else at 0.

    It asks the tier and not the engines, which report nothing while they are idle.
    """

    def __init__(self, gauge_class: type[Gauge], address: str, instance: str, engines: int) -> None:
        self._gauge = gauge_class(
            name=TIER_PORT_METRIC,
            documentation="The event ports of the cache tier that this pod uses, or 0",
            labelnames=["socket", "host"],
            multiprocess_mode="mostrecent",
        )
        self._address, self._instance, self._engines = address, instance, engines
        self._shown: dict[tuple[str, str], int] = {}
        self._closing = threading.Event()
        threading.Thread(target=self._run, name="kvfold-tier-ports", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            with (
                contextlib.suppress(p.TierError, zmq.ZMQError),  # as when descriptors run out
                contextlib.closing(Connection(self._address)) as connection,
            ):
                while not self._closing.is_set():
                    self._show(self._events_in(connection.ask(p.GetStatus(), p.Status)))
                    self._closing.wait(INTERVAL_S)
            self._show(None)
            self._closing.wait(INTERVAL_S)

    def _events_in(self, status: p.Status) -> Endpoints | None:
        clients = (client for each in status.namespaces for client in each.clients)
        own = [client for client in clients if client.events and self._is_own(client.instance)]
        schedulers = {client.instance for client in own if client.rank is None}
        workers = {client.instance for client in own if client.rank is not None}
        return own[0].events if own and len(schedulers & workers) >= self._engines else None

    def _is_own(self, instance: str) -> bool:
        """vLLM adds `_dp` and the rank to the name of each data-parallel engine."""
        return instance == self._instance or instance.startswith(f"{self._instance}_dp")

    def _show(self, endpoints: Endpoints | None) -> None:
        # With several API servers, a sample cannot be removed.
        self._shown = dict.fromkeys(self._shown, 0) | dict(_ports_of(endpoints))
        for labels, port in self._shown.items():
            self._gauge.labels(*labels).set(port)


def _ports_of(endpoints: Endpoints | None) -> Iterator[tuple[tuple[str, str], int]]:
    for socket, endpoint in endpoints._asdict().items() if endpoints else ():
        parts = urlsplit(endpoint or "")
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            yield (socket, parts.hostname), parts.port
