"""One pod of the fleet: what it serves, whether it is up, and its subscriptions."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from ..config import PodConfig
from ..indexer import Feed, History, Keeper, PodCache, PrefixIndex, Subscriber
from . import discovery
from .audit import Audit
from .discovery import Endpoints, Inquiry, ModelCard, NoAnswer, PodError
from .gauges import loads_by_rank
from .health import Health
from .policy import Policy, Target
from .tiers import Tiers, address_of

log = logging.getLogger(__name__)

PROBE_INTERVAL_S = 1.0
PODS_PER_INTERVAL = 50  # a larger fleet's pods are probed less often, to bound the cost
PODS_AT_ONCE = 20  # more probes together would stall requests
DESCRIBE_INTERVAL_S = 10.0  # adapters come and go while a pod runs


class Pod:
    def __init__(
        self,
        config: PodConfig,
        index: PrefixIndex,
        subscriber: Subscriber,
        tiers: Tiers,
        keeper: Keeper | None,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is told when its cards, its targets or its health change."""
        self.config = config
        self.name = config.name
        self.model = config.model
        self.only_prefills = config.role == "prefill"
        self.health = Health(is_up=config.url is None, on_change=on_change)
        self.problem: str | None = None  # why it is unhealthy, or has no events
        self.cards: dict[str, ModelCard] = {}  # by the name that a request gives as `model`
        self.targets: dict[int, Target] = {}  # by data-parallel rank
        self.audits: dict[int, Audit] = {}  # one for each target
        self.feeds: dict[int, Feed] = {}  # for those that have events
        self.pinned: dict[int, Endpoints] = {}  # by rank; these overrule all others
        self.probed = asyncio.Event()
        self._index = index
        self._subscriber = subscriber
        self._tiers = tiers
        self._keeper = keeper
        self._on_change = on_change
        self._is_probe_due, self._is_load_due = asyncio.Event(), asyncio.Event()
        self._pace, self._ticks_left = 1, 0
        self._stand_ins: dict[int, PodCache] = {}  # empty; they take a tier's credit for no feed
        self._barred_for: str | None = None
        self._sources: dict[int, Endpoints] = {}
        self._described_at = float("-inf")
        self._take_cards([])
        self._follow()

    @property
    def healthy(self) -> bool:
        return self.health.is_up

    def describe(self) -> list[dict[str, Any]]:
        """Its entries in GET /kv/v1/pods, one a rank."""
        return [
            {
                "name": self.name,
                "dp_rank": rank,
                "url": self.config.url,
                "model": self.model,
                "role": self.config.role,
                "healthy": self.healthy,
                "problem": self._problem_of(rank),
                "in_flight": self.targets[rank].in_flight if self.targets else 0,
                "shared_in_flight": self.targets[rank].shared_requests if self.targets else 0,
                **_describe_feed(self.feeds.get(rank)),
                "tier": self._tiers.describe(self, self.model),
                **(self.audits.get(rank) or Audit(self.name)).describe(),
            }
            for rank in self.targets or range(self.config.dp_size or 1)
        ]

    def _problem_of(self, rank: int) -> str | None:
        if self.healthy and self.health.is_failing(time.monotonic()):
            return "its last requests failed, so it is passed over while another pod will do"
        if self._barred_for or self.problem:
            return self._barred_for or self.problem
        feed = self.feeds.get(rank)
        if feed and self.audits[rank].is_silent():
            return f"it serves long prompts, but no event comes from {feed.events}"
        return (feed and feed.stream.cache.problem) or self._tiers.problem(self, self.model)

    def eject(self, problem: str) -> None:
        """Give it no traffic until a probe succeeds."""
        self.health.set_up(False)
        self._report(problem)

    def bar(self, cause: str | None) -> None:
        """Give it no new requests for that cause, or with None, do so again."""
        if cause and not self._barred_for:
            log.info("pod %s: %s", self.name, cause)
        self._barred_for = cause
        self.health.bar(cause is not None)

    def pin(self, rank: int, events: str | None, replay: str | None = None) -> None:
        """Take that rank's events from there, or with None, no longer."""
        if events is None:
            del self.pinned[rank]
        else:
            self.pinned[rank] = Endpoints(events, replay)
        self._follow()
        if self.healthy:
            self._report(None)

    def note_status(self, status: int) -> None:
        """Of a whole reply. A 4xx is the client's doing, and says nothing of the pod's health."""
        if status >= 500:
            self.health.request_failed(time.monotonic())
        elif status < 400:
            self.health.request_served()
        elif status == 404:  # perhaps for an adapter that it has unloaded
            self._described_at = float("-inf")

    def close(self) -> None:
        for feed in self.feeds.values():
            self._subscriber.unsubscribe(feed)
        self._tiers.leave(self)
        for cache in self._stand_ins.values():
            self._index.remove_pod(cache)

    def tick(self, pace: int) -> None:
        """Once an interval. Its turn comes every `pace` intervals, on average."""
        self._pace = pace
        self._ticks_left -= 1
        if self._ticks_left <= 0 or self.health.is_in_doubt():
            self._is_probe_due.set()
        for feed in self.feeds.values():
            feed.stream.cache.sent.expire(time.monotonic())

    async def watch(
        self, inquiry: Callable[[], Inquiry], on_described: Callable[["Pod"], None]
    ) -> None:
        while True:
            await self._probe(inquiry, on_described)
            if self._ticks_left <= 0:
                self._is_load_due.set()  # now, while there is a connection
                self._ticks_left = random.randrange(1, 2 * self._pace)  # or turns would bunch
            self._is_probe_due.clear()
            await self._is_probe_due.wait()

    async def _probe(
        self, inquiry: Callable[[], Inquiry], on_described: Callable[["Pod"], None]
    ) -> None:
        life_s = DESCRIBE_INTERVAL_S * self._pace
        try:
            await inquiry().check_health()
            if not self.healthy or time.monotonic() > self._described_at + life_s:
                await self._ask_what_it_is(inquiry())
                on_described(self)
            self.health.probe_passed()
        except (PodError, ValueError) as error:
            if isinstance(error, NoAnswer):
                self.health.probe_timed_out()
            else:
                self.health.probe_failed()
            if not self.healthy:
                self._report(str(error))
        self.probed.set()

    async def see_out(self, inquiry: Inquiry) -> None:
        """After its removal: a pod that freezes then must not keep its open requests for ever."""
        while True:
            await asyncio.sleep(PROBE_INTERVAL_S)
            if not self.health.give_ups:
                return
            try:
                await inquiry.check_health()
                self.health.probe_passed()
            except NoAnswer:
                self.health.probe_timed_out()
            except PodError:
                self.health.probe_failed()

    async def watch_load(self, inquiry: Callable[[], Inquiry], policy: Policy) -> None:
        while await self._is_load_due.wait():
            self._is_load_due.clear()
            try:
                page = await inquiry().metrics() if self.healthy else b""
            except PodError:
                await asyncio.sleep(DESCRIBE_INTERVAL_S if self.healthy else 0)
                continue
            for rank, load in loads_by_rank(page, len(self.targets) or 1).items():
                if rank in self.targets:
                    policy.observe(self.targets[rank], load, time.monotonic(), self._pace)

    async def ask_for_adapters(self, inquiry: Inquiry) -> None:
        with contextlib.suppress(PodError):
            cards = await inquiry.models()
            self.cards |= {card.id: card for card in cards if card.parent}
            self._on_change()

    async def _ask_what_it_is(self, inquiry: Inquiry) -> None:
        """Whatever the pod fails to say now stays as it last said, or as configured."""
        try:
            self._take_cards(await inquiry.models())
        except PodError as error:
            if self.model is None:
                raise PodError(f"{error}; set `pod_api_key`, or this pod's `model`") from None
        if self.model is None:
            raise PodError(f"{inquiry.url}/v1/models lists no model; set this pod's `model`")

        problem = "its KV events are off; start it with --kv-events-config"
        if not (self.config.events and self.config.dp_size):
            try:
                self._sources = await inquiry.sources()
            except PodError as error:
                problem = f"{error}; before vLLM 0.31, set this pod's `events` and `replay`"
        self._follow()
        self._described_at = time.monotonic()
        self._report(None if self.feeds else f"routed by load alone: {problem}")

    def _take_cards(self, cards: list[ModelCard]) -> None:
        bases = (card.id for card in cards if card.parent is None)
        self.model = self.config.model or next(bases, self.model)
        known, self.cards = self.cards, {card.id: card for card in cards}
        if self.model is not None:
            self.cards.setdefault(self.model, ModelCard(id=self.model))
        if _parents(known) != _parents(self.cards):
            self._on_change()

    def _follow(self) -> None:
        """Have a target for each rank, subscribed to where that rank now publishes."""
        if self.model is None:
            return
        wanted = discovery.endpoints_by_rank(self.config, self._sources)
        if self.pinned:
            own, wanted = wanted, wanted.copy() if self.config.dp_size or self._sources else {}
            for rank, (events, replay) in self.pinned.items():
                wanted[rank] = Endpoints(events, replay or (own.get(rank) or (None, None))[1])
        for rank, feed in list(self.feeds.items()):
            unchanged = wanted.get(rank) == (feed.events, feed.replay)
            if not unchanged or self.targets[rank].model != self.model:
                if feed.stream.last_seq is None and (unused := feed.stream.save()) and self._keeper:
                    self._keeper.give_back(unused)
                self._subscriber.unsubscribe(self.feeds.pop(rank))
                self.targets[rank].cache = None
                del self.audits[rank]
        known = self.targets
        self.targets = {
            rank: known.get(rank) or Target(self.name, rank, self.model, owner=self)
            for rank in wanted
        }
        if self.targets != known:
            self._on_change()
        self.audits = {rank: self.audits.get(rank) or Audit(self.name) for rank in wanted}
        for rank, endpoints in wanted.items():
            self.targets[rank].model = self.model
            if endpoints and rank not in self.feeds:
                self._subscribe(self.targets[rank], endpoints)
        if self.config.tier:
            self._use_tier()

    def _use_tier(self) -> None:
        for rank, cache in list(self._stand_ins.items()):
            if rank in self.feeds or rank not in self.targets or cache.model != self.model:
                self._index.remove_pod(self._stand_ins.pop(rank))
        for rank, target in self.targets.items():
            if rank not in self.feeds and rank not in self._stand_ins:
                cache = self._index.add_pod(self.name, target.model, dp_rank=rank)
                target.cache = self._stand_ins[rank] = cache
        self._tiers.use(self, self.config, [t.cache for t in self.targets.values() if t.cache])

    def _subscribe(self, target: Target, endpoints: Endpoints) -> None:
        rank, groups = target.dp_rank, self.config.groups
        target.cache = self._index.add_pod(self.name, target.model, dp_rank=rank, groups=groups)
        saved = self._keeper.claim(target.cache) if self._keeper else None
        tier, _ = address_of(self.config) or (None, None)
        feed = self.feeds[rank] = self._subscriber.subscribe(target.cache, *endpoints, saved, tier)
        self.audits[rank] = Audit(self.name, feed.stream, partial(self._subscriber.reconcile, feed))

    def _report(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("pod %s: %s", self.name, problem)
        elif not problem and (self.problem or not self.probed.is_set()):
            log.info("pod %s: up, serving %r", self.name, self.model)
        self.problem = problem


async def keep_ticking(pods: Collection[Pod]) -> None:
    """`pods` may change. One timer serves all, and takes them a few at a time."""
    while True:
        listed = list(pods)
        pace, parts = max(1, len(listed) // PODS_PER_INTERVAL), 1 + len(listed) // PODS_AT_ONCE
        for part in range(parts):
            await asyncio.sleep(PROBE_INTERVAL_S / parts)
            for pod in listed[part::parts]:
                pod.tick(pace)


def _parents(cards: dict[str, ModelCard]) -> dict[str, str | None]:
    return {name: card.parent for name, card in cards.items()}


def _describe_feed(feed: Feed | None) -> dict[str, Any]:
    stream = feed.stream if feed else None
    events, stored, removed = stream.cache.turnover if stream else (0, 0, 0)
    return {
        "events": feed.events if feed else None,
        "subscribed": stream.is_connected if stream else False,
        "last_seq": stream.last_seq if stream else None,
        "history": stream.history if stream else History.PARTIAL,
        "blocks": stream.cache.blocks if stream else {},
        "received_events": events,
        "stored_blocks": stored,
        "removed_blocks": removed,
        "gaps": stream.gaps if stream else 0,
        "restarts": stream.restarts if stream else 0,
        "dropped_blocks": stream.cache.dropped_blocks if stream else 0,
        "orphans": stream.cache.orphans if stream else 0,
        "malformed_batches": stream.malformed_batches if stream else 0,
        "ignored_events": stream.cache.ignored_events if stream else 0,
    }
