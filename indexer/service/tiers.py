"""The subscriptions to cache tiers: one for each, however many pods name it."""

import logging
from functools import partial
from typing import Any

from ...config import PodConfig, addresses
from .. import PodCache, PrefixIndex
from ..core.shared_tier import TierCache
from ..events.subscriber import Subscriber, Subscription

log = logging.getLogger(__name__)

DOWN_S = 3.0  # with no connection, after which a tier is said to be down


class Tiers:
    def __init__(self, index: PrefixIndex, subscriber: Subscriber) -> None:
        self._index, self._subscriber = index, subscriber
        self._feeds: dict[tuple[str, str | None], Subscription[TierCache]] = {}
        self._users: dict[object, tuple[Subscription[TierCache], list[PodCache]]] = {}
        self._seen_at: dict[Subscription[TierCache], float] = {}
        self._down: set[Subscription[TierCache]] = set()

    def use(self, pod: object, config: PodConfig, caches: list[PodCache]) -> None:
        """Credit these caches, in place of the pod's earlier ones, with what its tier holds."""
        address = address_of(config)
        assert address
        if address not in self._feeds:
            tier = TierCache(address[0], self._index)
            self._feeds[address] = self._subscriber.subscribe_tier(tier, *address)
        self._users[pod] = self._feeds[address], caches
        self._share(self._feeds[address])

    def show(self, pod: object, feed: Subscription[TierCache]) -> None:
        """Only describe this tier as the pod's. It is a log's, which has its own users."""
        self._users[pod] = feed, []

    def leave(self, pod: object) -> None:
        if pod in self._users:
            feed, _ = self._users.pop(pod)
            if not self._share(feed):
                self._subscriber.unsubscribe(self._feeds.pop((feed.events, feed.replay)))
                self._seen_at.pop(feed, None)
                self._down.discard(feed)

    def check(self, pod: object, now: float) -> None:
        """Logs it once when the pod's tier goes down, and once when it returns."""
        if pod not in self._users:
            return
        feed, _ = self._users[pod]
        if feed.stream.is_connected or feed not in self._seen_at:
            self._seen_at[feed] = now
        is_down = now > self._seen_at[feed] + DOWN_S
        if is_down and feed not in self._down:
            log.warning("the cache tier at %s does not answer", feed.events)
            self._down.add(feed)
        elif feed in self._down and not is_down:
            log.info("the cache tier at %s answers again", feed.events)
            self._down.remove(feed)

    def describe(self, pod: object, model: str | None) -> dict[str, Any] | None:
        """The `tier` of the pod's entries in GET /kv/v1/pods."""
        if pod not in self._users:
            return None
        feed, _ = self._users[pod]
        stream = feed.stream
        return {
            "events": feed.events,
            "subscribed": stream.is_connected,
            "last_seq": stream.last_seq,
            "history": stream.history,
            "blocks": stream.cache.blocks(model),
            "malformed_batches": stream.malformed_batches,
        }

    def problem(self, pod: object, model: str | None) -> str | None:
        if pod not in self._users:
            return None
        feed, _ = self._users[pod]
        down = f"its cache tier at {feed.events} does not answer" if feed in self._down else None
        return feed.problem or down or feed.stream.cache.problem(model)

    def _share(self, feed: Subscription[TierCache]) -> bool:
        """Whether any pod is left."""
        users = [caches for each, caches in self._users.values() if each is feed]
        feed.stream.cache.users = tuple(cache for caches in users for cache in caches)
        return bool(users)


def address_of(config: PodConfig) -> tuple[str, str | None] | None:
    """Of the pod's tier: its events, which also name it, and its replay."""
    if not config.tier:
        return None
    locate = partial(addresses.on_host_of, config.url or "")
    return locate(config.tier), config.tier_replay and locate(config.tier_replay)
