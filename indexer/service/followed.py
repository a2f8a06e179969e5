"""The pods and tiers that an `Indexer` follows, and their status."""

import logging
from dataclasses import dataclass

import msgspec

from ...config.addresses import Endpoints
from ..core.cache import PodCache
from ..core.shared_tier import TierCache
from ..events.sequencer import History
from ..events.subscriber import Subscription
from .accuracy import AccuracyCheck, Checks

log = logging.getLogger(__name__)

TIER_DOWN_S = 3.0  # with no connection, after which a tier is said to be down


class TierStatus(msgspec.Struct):
    events: str
    subscribed: bool
    last_seq: int | None
    history: History
    blocks: int
    malformed_batches: int


class IndexStatus(msgspec.Struct, kw_only=True):
    """The indexer's part of an entry in GET /kv/v1/pods. docs/api.md explains the fields."""

    events: str | None = None
    subscribed: bool = False
    last_seq: int | None = None
    history: History = History.PARTIAL
    blocks: dict[str, int] = {}
    received_events: int = 0
    stored_blocks: int = 0
    removed_blocks: int = 0
    gaps: int = 0
    restarts: int = 0
    dropped_blocks: int = 0
    orphans: int = 0
    malformed_batches: int = 0
    ignored_events: int = 0
    tier: TierStatus | None = None
    checks: Checks = msgspec.field(default_factory=Checks)


@dataclass(eq=False)
class FollowedTier:
    subscription: Subscription[TierCache]
    followers: int = 0
    is_down: bool = False

    def check(self, now: float) -> None:
        """Log it once when the tier goes down, and once when it returns."""
        was_down, address = self.is_down, self.subscription.events
        self.is_down = self.subscription.disconnected_s(now) > TIER_DOWN_S
        if self.is_down and not was_down:
            log.warning("the cache tier at %s does not answer", address)
        elif was_down and not self.is_down:
            log.info("the cache tier at %s answers again", address)

    def problem(self, model: str) -> str | None:
        own = self.subscription
        down = f"its cache tier at {own.events} does not answer" if self.is_down else None
        return own.problem or down or own.sequencer.cache.problem(model)

    def status(self, model: str) -> TierStatus:
        own = self.subscription.sequencer
        state = own.is_connected, own.last_seq, own.history, own.cache.blocks(model)
        return TierStatus(self.subscription.events, *state, own.malformed_batches)


@dataclass(eq=False)
class FollowedPod:
    """One rank of a pod. With no events it has no subscription, and a cache only for its tier."""

    name: str
    dp_rank: int
    model: str
    endpoints: Endpoints | None
    tier: Endpoints | None
    cache: PodCache | None
    subscription: Subscription | None
    accuracy: AccuracyCheck

    @property
    def is_connected(self) -> bool:
        return bool(self.subscription and self.subscription.sequencer.is_connected)

    @property
    def arrivals(self) -> int:
        """How many batches have come so far."""
        return self.subscription.sequencer.arrivals if self.subscription else 0

    def problem(self) -> str | None:
        if not (own := self.subscription):
            return None
        silence = f"it serves long prompts, but no event comes from {own.events}"
        silent = silence if self.accuracy.is_silent() else None
        return own.problem or silent or own.sequencer.cache.problem

    def fill_status(self, status: IndexStatus) -> None:
        status.checks = self.accuracy.checks()
        if self.subscription:
            own, cache = self.subscription.sequencer, self.subscription.sequencer.cache
            status.events, status.subscribed = self.subscription.events, own.is_connected
            status.last_seq, status.history, status.blocks = own.last_seq, own.history, cache.blocks
            status.received_events, status.stored_blocks, status.removed_blocks = cache.event_counts
            status.gaps, status.restarts = own.gaps, own.restarts
            status.dropped_blocks, status.orphans = cache.dropped_blocks, cache.orphans
            status.malformed_batches = own.malformed_batches
            status.ignored_events = cache.ignored_events
        if self.accuracy.is_silent():
            status.history = History.SILENT
