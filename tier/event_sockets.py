"""Decides for which pods the tier publishes events, and opens its sockets for them."""

import ipaddress
import logging
import re
from collections.abc import Callable
from pathlib import Path

import zmq

from ..config import addresses
from ..config.addresses import Endpoints
from .protocol import EventsHost, TierError
from .publisher import Publisher

log = logging.getLogger(__name__)


class EventSockets:
    """The sockets of `--events`, or without that flag, sockets that are open while pods ask.

    Events carry prompts. So a pod that asks names the address on which it publishes its own, and
    is served on that address or not at all.
    """

    def __init__(self, given: Publisher | None) -> None:
        self._given = self._publisher = given
        self._host: str | None = None

    def open_for(self, host: EventsHost | None) -> Endpoints | None:
        """Return where the events of a client that asks for `host` go, or None for nowhere."""
        if host and not self._given:
            try:
                self._open(host)
            except (TierError, zmq.ZMQError) as error:  # the latter if descriptors run out
                why = f"{error}; give the tier --events and --replay"
                log.warning("no events for a pod that publishes on %s: %s", host.address, why)
                return None
        if self._publisher and (host or self._given):
            return Endpoints(self._publisher.events, self._publisher.replay)
        return None

    def publish(self, payload: bytes, topic: bytes) -> None:
        if self._publisher:
            self._publisher.publish(payload, topic)

    def close(self) -> None:
        """Close the sockets that pods have asked for. The next pod to ask gets new ones."""
        if self._publisher and not self._given:
            log.info("events are off, until a pod asks for them")
            self._publisher.close()
            self._publisher = self._host = None

    def _open(self, host: EventsHost) -> None:
        if host.network != own_network():  # its * or 127.0.0.1 is not the tier's
            raise TierError("it has a network of its own")
        if self._host is None:
            address = f"tcp://{addresses.join(_checked(host.address), 0)}"
            opened = Publisher(address, address)
            self._publisher, self._host = opened, host.address
            log.info("events on %s, replay on %s, as a pod asks", opened.events, opened.replay)
        elif host.address != self._host:
            raise TierError(f"other pods have them on {self._host}")


def host_bound_by(endpoint: str, node_ip: Callable[[], str]) -> str | None:
    """Return the address on which vLLM listens for that `endpoint`, if it listens on TCP."""
    if endpoint == "tcp://*:0":
        return None if (host := node_ip()) in addresses.WILDCARDS else host
    found = re.fullmatch(r"tcp://(?:(\*)|\[::ffff:([\d.]+)\]):\d+", endpoint)
    return found[1] or found[2] if found else None


def own_network() -> int:
    """Return the number of this process's network namespace, or 0 without /proc."""
    try:
        return Path("/proc/self/ns/net").stat().st_ino
    except OSError:
        return 0


def _checked(host: str) -> str:
    try:
        return host if host == "*" else str(ipaddress.ip_address(host))
    except ValueError:
        raise TierError("that is not an IP address") from None
