"""One pod of the fleet: what it serves, whether it is up, and its subscriptions."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from ...config import PodConfig
from ...indexer import PodCache, PrefixIndex
from ...indexer.events.sequencer import History
from ...indexer.events.subscriber import Subscriber, Subscription
from ...indexer.service.accuracy import AccuracyCheck
from ...indexer.service.tiers import Tiers, address_of
from ...indexer.storage.snapshot_store import SnapshotStore
from ..engines import client
from ..engines.client import Endpoints, EngineClient, KeyRefused, ModelCard, OwnTrouble, PodError
from ..scheduling.scheduler import Target
from .engine import Engine
from .health import Health

log = logging.getLogger(__name__)

ANY_LENGTH = 2**63  # the `max_model_len` of a pod that states none
GONE_S = 5.0  # without its publisher, after which a pod with no `url` is taken to be down


class Pod:
    def __init__(
        self,
        config: PodConfig,
        index: PrefixIndex,
        subscriber: Subscriber,
        tiers: Tiers,
        keeper: SnapshotStore | None,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is told when anything changes that decides which requests it may get."""
        self.config = config
        self.name = config.name
        self.model = config.model
        self.only_prefills = config.role == "prefill"
        self.health = Health(is_up=config.url is None, on_change=on_change)
        self.problem: str | None = None  # why it is unhealthy, or has no events
        self.cards: dict[str, ModelCard] = {}  # by the name that a request gives as `model`
        self.targets: dict[int, Target] = {}  # by data-parallel rank
        self.engines: dict[int, Engine] = defaultdict(Engine)  # by rank
        self.max_model_len = ANY_LENGTH
        self.needs_key = False
        self.accepted_key: str | None = None  # kvfold's `Authorization`, if the pod takes it
        self.audits: dict[int, AccuracyCheck] = {}  # one for each target
        self.feeds: dict[int, Subscription] = {}  # for those that have events
        self.pinned: dict[int, Endpoints] = {}  # by rank; these overrule all others
        self.probed = asyncio.Event()
        self.described_at = float("-inf")
        self._index = index
        self._subscriber = subscriber
        self._tiers = tiers
        self._keeper = keeper
        self.on_change = on_change
        self._stand_ins: dict[int, PodCache] = {}  # empty; they take a tier's credit for no feed
        self._barred_for: str | None = None
        self._sources: dict[int, Endpoints] = {}
        self._take_cards([])
        self._follow()

    @property
    def healthy(self) -> bool:
        return self.health.is_up

    def rank_header(self, rank: int) -> int | None:
        """What pins a request there. Events count the ranks of all of an engine's nodes."""
        if len(self.targets) < 2:
            return None
        return rank - client.first_rank(self.cards.get(self.model or ""), self._sources)

    def describe(self, eligible: Container[Target]) -> list[dict[str, Any]]:
        """Its entries in GET /kv/v1/pods, one a rank."""
        return [
            {
                "name": self.name,
                "dp_rank": rank,
                "url": self.config.url,
                "model": self.model,
                "role": self.config.role,
                "healthy": self.targets.get(rank) in eligible,
                "problem": self._problem_of(rank),
                "in_flight": self.targets[rank].in_flight if self.targets else 0,
                "shared_in_flight": self.targets[rank].shared_requests if self.targets else 0,
                **_describe_feed(self.feeds.get(rank)),
                "tier": self._tiers.describe(self, self.model),
                **(self.audits.get(rank) or AccuracyCheck(self.name)).describe(),
            }
            for rank in self.targets or range(self.config.dp_size or 1)
        ]

    def _problem_of(self, rank: int) -> str | None:
        if self.healthy and (problem := self.engines[rank].problem(time.monotonic())):
            return problem
        if self._barred_for or self.problem:
            return self._barred_for or self.problem
        feed = self.feeds.get(rank)
        if feed and feed.problem:
            return feed.problem
        if feed and self.audits[rank].is_silent():
            return f"it serves long prompts, but no event comes from {feed.events}"
        return (feed and feed.stream.cache.problem) or self._tiers.problem(self, self.model)

    def eject(self, problem: str) -> None:
        """Give it no traffic until a probe succeeds."""
        self.health.set_up(False)
        self.report(problem)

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
            self.report(None)

    def describe_again(self) -> None:
        """At its next health check."""
        self.described_at = float("-inf")

    def check_publishers(self, now: float) -> None:
        """For a pod with no `url`, they are the only sign of life."""
        for rank, feed in self.feeds.items():
            engine = self.engines[rank]
            if feed.stream.is_connected or engine.connected_at is None:
                engine.connected_at = now
            if (is_gone := now > engine.connected_at + GONE_S) != engine.is_gone:
                engine.is_gone = is_gone
                self.on_change()

    def check_tier(self, now: float) -> None:
        self._tiers.check(self, now)

    def close(self) -> None:
        for feed in self.feeds.values():
            self._subscriber.unsubscribe(feed)
        self._tiers.leave(self)
        for cache in self._stand_ins.values():
            self._index.remove_pod(cache)

    async def ask_for_adapters(self, inquiry: EngineClient) -> None:
        with contextlib.suppress(PodError):
            cards = await inquiry.models()
            self.cards |= {card.id: card for card in cards if card.parent}
            self.on_change()

    async def ask_what_it_is(self, inquiry: EngineClient) -> None:
        """Whatever the pod fails to say now stays as it last said, or as configured."""
        try:
            cards = await inquiry.models()
            needs_key = bool(inquiry.authorization) and not await inquiry.takes_key([])
            self._note_key(needs_key, inquiry.authorization)
            self._take_cards(cards)
        except OwnTrouble:
            raise
        except PodError as error:
            if isinstance(error, KeyRefused):
                self._note_key(True, None)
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
        self.described_at = time.monotonic()
        self.report(None if self.feeds else f"routed by load alone: {problem}")

    def _note_key(self, needs_key: bool, accepted: str | None) -> None:
        if (needs_key, accepted) != (self.needs_key, self.accepted_key):
            self.needs_key, self.accepted_key = needs_key, accepted
            self.on_change()

    def _take_cards(self, cards: list[ModelCard]) -> None:
        bases = (card.id for card in cards if card.parent is None)
        self.model = self.config.model or next(bases, self.model)
        known, self.cards = self.cards, {card.id: card for card in cards}
        if self.model is not None:
            self.cards.setdefault(self.model, ModelCard(id=self.model))
        stated = getattr(self.cards.get(self.model or ""), "max_model_len", None)
        length, self.max_model_len = self.max_model_len, ANY_LENGTH
        if type(stated) is int and stated > 0:
            self.max_model_len = stated
        if _parents(known) != _parents(self.cards) or length != self.max_model_len:
            self.on_change()

    def _follow(self) -> None:
        """Have a target for each rank, subscribed to where that rank now publishes."""
        if self.model is None:
            return
        wanted = client.endpoints_by_rank(self.config, self._sources)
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
            self.on_change()
        self.audits = {rank: self.audits.get(rank) or AccuracyCheck(self.name) for rank in wanted}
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
        self.audits[rank] = AccuracyCheck(
            self.name, feed.stream, partial(self._subscriber.reconcile, feed)
        )

    def report(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("pod %s: %s", self.name, problem)
        elif not problem and (self.problem or not self.probed.is_set()):
            log.info("pod %s: up, serving %r", self.name, self.model)
        self.problem = problem


def _parents(cards: dict[str, ModelCard]) -> dict[str, str | None]:
    return {name: card.parent for name, card in cards.items()}


def _describe_feed(feed: Subscription | None) -> dict[str, Any]:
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
