"""Pods that connect to a socket of ours, as llm-d has them do: which pod is each sender?"""

import asyncio
import logging
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import zmq

from ...config import ConfigError, PodConfig
from ...config.settings import MAX_DP_SIZE
from ...indexer.events.inbox import MAX_SENDERS, WAIT_S, InboundPublisher
from ..fleet.fleet import Fleet
from ..fleet.pod import Pod

log = logging.getLogger(__name__)

LOOK_S = 0.1
SHUNNED_S = 2 * WAIT_S  # after its pod's removal, so that a late batch does not bring it back
FORGOTTEN_S = 600.0  # of silence; nothing else shows that a pod with no `url` has gone


@dataclass
class _Match:
    pod: Pod
    is_ours: bool  # it was added for this sender
    heard_at: float
    arrivals: int = 0


class InboundPods:
    def __init__(self, fleet: Fleet, *, may_add: bool) -> None:
        """With `may_add`, a sender that is no known pod becomes one, which gets no traffic."""
        self._fleet, self._may_add = fleet, may_add
        self._matches: dict[str, _Match] = {}  # by the name in the topic
        self._shunned: dict[str, float] = {}

    async def listen(self, endpoints: list[str]) -> list[str]:
        try:
            bound = await asyncio.wrap_future(self._fleet.subscriber.listen(endpoints))
        except zmq.ZMQError as error:
            raise ConfigError(f"events_listen: cannot bind: {error}") from None
        log.info("taking pods' events on %s", ", ".join(bound))
        return bound

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_S)
            senders = await asyncio.wrap_future(self._fleet.subscriber.strangers())
            may_move = any(match.is_ours for match in self._matches.values())
            known, now = self._by_address() if senders or may_move else {}, time.monotonic()
            self._review(known, now)
            for sender in senders:
                if sender.pod in self._shunned and not known.get(sender.pod):
                    self._fleet.subscriber.turn_away(sender)  # or its successor would get them
                elif sender.dp_rank < MAX_DP_SIZE:
                    self._place(sender, known.get(sender.pod), now)

    def _by_address(self) -> dict[str, Pod | None]:
        """A host that several pods share stands for none of them."""
        ours = {match.pod for match in self._matches.values() if match.is_ours}
        pods = [pod for pod in self._fleet.pods.values() if pod not in ours]
        found: dict[str, Pod | None] = {}
        for pod in pods:
            parts = urlsplit(pod.config.url or "")
            for name in {parts.netloc, parts.hostname or "", f"{parts.hostname}:{parts.port}"}:
                found[name] = None if name in found else pod
        return found | {pod.name: pod for pod in pods}

    def _review(self, known: dict[str, Pod | None], now: float) -> None:
        self._shunned = {name: until for name, until in self._shunned.items() if until > now}
        for name, match in list(self._matches.items()):
            if self._fleet.pods.get(match.pod.name) is not match.pod:
                del self._matches[name]
                self._shunned[name] = now + SHUNNED_S
            elif match.is_ours:
                arrivals = sum(feed.stream.arrivals for feed in match.pod.feeds.values())
                if arrivals != match.arrivals:
                    match.arrivals, match.heard_at = arrivals, now
                if known.get(name) or now > match.heard_at + FORGOTTEN_S:
                    self._fleet.remove(self._matches.pop(name).pod.name)

    def _place(self, sender: InboundPublisher, pod: Pod | None, now: float) -> None:
        name = sender.pod
        if pod:
            self._matches[name] = _Match(pod, False, now)
        elif (
            (match := self._matches.get(name)) and match.is_ours and match.pod.model != sender.model
        ):
            self._fleet.remove(self._matches.pop(name).pod.name)
        if name not in self._matches:
            if not self._may_add or len(self._matches) >= MAX_SENDERS:
                return
            config = PodConfig.model_construct(name=name, model=sender.model)
            self._matches[name] = _Match(self._fleet.add(config), True, now)
        self._matches[name].pod.pin(sender.dp_rank, sender.topic)
