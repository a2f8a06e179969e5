"""The subscriptions to cache tiers: one for each, however many pods name it."""

from functools import partial
from typing import Any

from ..config import PodConfig, addresses
from ..indexer import PodCache, PrefixIndex
from ..indexer.subscriber import Feed, Subscriber
from ..indexer.tier import TierCache


class Tiers:
    def __init__(self, index: PrefixIndex, subscriber: Subscriber) -> None:
        self._index, self._subscriber = index, subscriber
        self._feeds: dict[tuple[str, str | None], Feed[TierCache]] = {}
        self._users: dict[object, tuple[Feed[TierCache], list[PodCache]]] = {}

    def use(self, pod: object, config: PodConfig, caches: list[PodCache]) -> None:
        """Credit these caches, in place of the pod's earlier ones, with what its tier holds."""
        address = address_of(config)
        assert address
        if address not in self._feeds:
            tier = TierCache(address[0], self._index)
            self._feeds[address] = self._subscriber.subscribe_tier(tier, *address)
        self._users[pod] = self._feeds[address], caches
        self._share(self._feeds[address])

    def show(self, pod: object, feed: Feed[TierCache]) -> None:
        """Only describe this tier as the pod's. It is a log's, which has its own users."""
        self._users[pod] = feed, []

    def leave(self, pod: object) -> None:
        if pod in self._users:
            feed, _ = self._users.pop(pod)
            if not self._share(feed):
                self._subscriber.unsubscribe(self._feeds.pop((feed.events, feed.replay)))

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
        return self._users[pod][0].stream.cache.problem(model) if pod in self._users else None

    def _share(self, feed: Feed[TierCache]) -> bool:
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
