"""Matching inbound publishers, which connect to kvfold as they do to llm-d, with their pods."""

import asyncio
import logging
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import zmq

from ...config import ConfigError, PodConfig
from ...config.settings import MAX_DP_SIZE
from ...indexer.events.inbox import MAX_PUBLISHERS, WAIT_S, InboundPublisher
from ...indexer.events.subscriber import Subscriber
from ..fleet.fleet import Fleet
from ..fleet.pod import Pod

log = logging.getLogger(__name__)

POLL_S = 0.1
IGNORED_S = 2 * WAIT_S  # after its pod's removal, so that a late batch does not bring it back
FORGOTTEN_S = 600.0  # of silence; nothing else shows that a pod with no `url` has gone


@dataclass
class _Match:
    pod: Pod
    was_added: bool  # for this publisher
    heard_at: float
    arrivals: int = 0


class InboundPods:
    def __init__(self, fleet: Fleet, subscriber: Subscriber, *, may_add: bool) -> None:
        """With `may_add`, a publisher that is no known pod becomes one, which gets no traffic."""
        self._fleet, self._subscriber, self._may_add = fleet, subscriber, may_add
        self._matches: dict[str, _Match] = {}  # by the name in the topic
        self._ignored: dict[str, float] = {}

    async def listen(self, endpoints: list[str]) -> list[str]:
        try:
            bound = await asyncio.wrap_future(self._subscriber.listen(endpoints))
        except zmq.ZMQError as error:
            raise ConfigError(f"events_listen: cannot bind: {error}") from None
        log.info("taking pods' events on %s", ", ".join(bound))
        return bound

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            publishers = await asyncio.wrap_future(self._subscriber.unmatched())
            may_move = any(match.was_added for match in self._matches.values())
            known, now = self._by_address() if publishers or may_move else {}, time.monotonic()
            self._review(known, now)
            for publisher in publishers:
                if publisher.pod in self._ignored and not known.get(publisher.pod):
                    self._subscriber.discard(publisher)  # or its successor would get them
                elif publisher.dp_rank < MAX_DP_SIZE:
                    self._place(publisher, known.get(publisher.pod), now)

    def _by_address(self) -> dict[str, Pod | None]:
        """Pods by name, address and host. A host that several pods share stands for none."""
        added = {match.pod for match in self._matches.values() if match.was_added}
        pods = [pod for pod in self._fleet.pods.values() if pod not in added]
        found: dict[str, Pod | None] = {}
        for pod in pods:
            parts = urlsplit(pod.config.url or "")
            for name in {parts.netloc, parts.hostname or "", f"{parts.hostname}:{parts.port}"}:
                found[name] = None if name in found else pod
        return found | {pod.name: pod for pod in pods}

    def _review(self, known: dict[str, Pod | None], now: float) -> None:
        self._ignored = {name: until for name, until in self._ignored.items() if until > now}
        for name, match in list(self._matches.items()):
            if self._fleet.pods.get(match.pod.name) is not match.pod:
                del self._matches[name]
                self._ignored[name] = now + IGNORED_S
            elif match.was_added:
                arrivals = sum(each.followed.arrivals for each in match.pod.engines.values())
                if arrivals != match.arrivals:
                    match.arrivals, match.heard_at = arrivals, now
                if known.get(name) or now > match.heard_at + FORGOTTEN_S:
                    self._fleet.remove(self._matches.pop(name).pod.name)

    def _place(self, publisher: InboundPublisher, pod: Pod | None, now: float) -> None:
        name = publisher.pod
        if pod:
            self._matches[name] = _Match(pod, False, now)
        elif (
            (match := self._matches.get(name))
            and match.was_added
            and match.pod.model != publisher.model
        ):
            self._fleet.remove(self._matches.pop(name).pod.name)
        if name not in self._matches:
            if not self._may_add or len(self._matches) >= MAX_PUBLISHERS:
                return
            config = PodConfig.model_construct(name=name, model=publisher.model)
            self._matches[name] = _Match(self._fleet.add(config), True, now)
        self._matches[name].pod.pin(publisher.dp_rank, publisher.topic)
