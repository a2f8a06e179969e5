"""Decides for which pods the tier publishes events, and opens its sockets for them."""

import ipaddress
import logging
import re
from collections.abc import Callable

from ..config import addresses
from ..config.addresses import Endpoints
from .protocol import TierError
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

    def open_for(self, host: str | None) -> Endpoints | None:
        """Return where the events of a client that asks for `host` go, or None for nowhere."""
        if host and not self._given:
            try:
                self._open(host)
            except TierError as error:
                fix = "give the tier --events and --replay"
                log.warning("no events for a pod that publishes on %s: %s; %s", host, error, fix)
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

    def _open(self, host: str) -> None:
        if self._host is None:
            address = f"tcp://{addresses.join(_checked(host), 0)}"
            opened = Publisher(address, address)
            self._publisher, self._host = opened, host
            log.info("events on %s, replay on %s, as a pod asks", opened.events, opened.replay)
        elif host != self._host:
            raise TierError(f"other pods have them on {self._host}")


def host_bound_by(endpoint: str, node_ip: Callable[[], str]) -> str | None:
    """Return the address on which vLLM listens for that `endpoint`, if it listens on TCP."""
    if endpoint == "tcp://*:0":
        return None if (host := node_ip()) in addresses.WILDCARDS else host
    found = re.fullmatch(r"tcp://(?:(\*)|\[::ffff:([\d.]+)\]):\d+", endpoint)
    return found[1] or found[2] if found else None


def _checked(host: str) -> str:
    try:
        return host if host == "*" else str(ipaddress.ip_address(host))
    except ValueError:
        raise TierError("that is not an IP address") from None
