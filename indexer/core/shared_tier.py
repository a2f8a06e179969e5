"""`TierCache`: what a shared cache tier has stored, for the pods that use it.

A tier publishes one topic for each namespace. Each gets one slot in the index, however many pods
share it. The connector loads a tier's hit only if it is the longer, so a pod's hit is the greater
of its own and its tier's.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from ...config.settings import MAX_GROUPS
from ...decoder import AllBlocksCleared, DecodeError, decode_batch
from ...decoder.topic import TierTopic
from . import rules
from .cache import PodCache
from .index import PrefixIndex
from .snapshot import SavedPod

log = logging.getLogger(__name__)

MAX_NAMESPACES = 256
CLEARED_BYTES = 64  # a batch of just `AllBlocksCleared` is shorter


class TierCache:
    def __init__(self, name: str, index: PrefixIndex) -> None:
        self.name = name
        self.is_reachable: Callable[[], bool] = lambda: True  # if not, its pods cannot load
        self.users: tuple[PodCache, ...] = ()  # replaced whole, as lookups read it
        self._index = index
        self._caches: dict[bytes, PodCache] = {}  # by topic; also replaced whole
        self._namespaces: Counter[str] = Counter()  # how many each model has

    def blocks(self, model: str | None) -> int:
        """Return how many parts of chunks the tier has for the model, summed over groups."""
        return sum(
            sum(cache.blocks.values()) for cache in self._caches.values() if cache.model == model
        )

    def problem(self, model: str | None) -> str | None:
        if not self.is_reachable():
            return f"no event comes from its tier {self.name}, so that gets no credit"
        if model is None or (count := self._namespaces[model]) < 2:
            return None
        return (
            f"its tier {self.name} has {count} namespaces for the model {model!r}, "
            "so none gets credit; give pods that differ in weights, KV type, layout or release "
            "different model names, or tiers of their own"
        )

    def try_apply(self, topic: bytes, payload: bytes) -> bool:
        if _ends_a_namespace(payload) and _parse(topic):
            if topic in self._caches:
                self._remove_namespace(topic)
            return True
        if topic not in self._caches:
            if not (about := _parse(topic)) or len(self._caches) >= MAX_NAMESPACES:
                return bool(about)
            self._add_namespace(topic, about)
        return self._caches[topic].try_apply(payload)

    def apply_some(self, messages: list[bytes]) -> tuple[int, bool]:
        """Like `PodCache.apply_some`, for messages made by `with_topic`."""
        for taken, message in enumerate(messages, 1):
            if not self.try_apply(*split_topic(message)):
                return taken, False
        return len(messages), True

    def decode_error(self, message: bytes) -> DecodeError:
        topic, payload = split_topic(message)
        if _parse(topic):
            return PodCache.decode_error(payload)
        return DecodeError(f"the topic {topic[:80]!r} is not a tier's; is it a pod's endpoint?")

    def clear(self, *, keep_layout: bool = False) -> None:
        for topic in self._caches:
            self._remove_namespace(topic)

    def save(self, last_seq: int) -> list[SavedPod]:
        """Return each namespace as if it were a pod, whose name is its topic in hexadecimal."""
        return [
            SavedPod(topic.hex(), 0, cache.model, last_seq, 0, False, cache.save())
            for topic, cache in self._caches.items()
        ]

    def load(self, namespaces: Iterable[SavedPod]) -> None:
        """Replace all namespaces by those that `save` returned, or raise `ValueError`."""
        self.clear()
        for saved in namespaces:
            if not (about := _parse(topic := bytes.fromhex(saved.name))) or topic in self._caches:
                raise ValueError("a namespace's name is not a tier's topic, or comes twice")
            self._add_namespace(topic, about)
            self._caches[topic].load(saved.blocks)

    def _pods_of(self, model: str) -> list[PodCache]:
        if self._namespaces[model] != 1 or not self.is_reachable():
            return []
        return [pod for pod in self.users if pod.model == model]

    def _add_namespace(self, topic: bytes, about: TierTopic) -> None:
        self._namespaces[about.model] += 1
        plan, pods = rules.shared_tier_plan(about), partial(self._pods_of, about.model)
        cache = self._index.add_shared_tier(self.name, about.model, plan, pods)
        self._caches = self._caches | {topic: cache}
        if self._namespaces[about.model] == 2:
            log.warning("pods of %r: %s", about.model, self.problem(about.model))

    def _remove_namespace(self, topic: bytes) -> None:
        cache = self._caches[topic]
        self._index.remove_pod(cache)
        self._caches = {each: other for each, other in self._caches.items() if other is not cache}
        self._namespaces -= Counter([cache.model])


def with_topic(topic: bytes, payload: bytes) -> bytes:
    """Return both as one message, since a `Sequencer` passes on one string for each batch."""
    return len(topic).to_bytes(4) + topic + payload


def split_topic(message: bytes) -> tuple[bytes, bytes]:
    end = 4 + int.from_bytes(message[:4])
    return message[4:end], message[end:]


def _parse(topic: bytes) -> TierTopic | None:
    about = TierTopic.parse(topic)
    return about if about and len(about.windows) <= MAX_GROUPS else None


def _ends_a_namespace(payload: bytes) -> bool:
    try:
        return len(payload) < CLEARED_BYTES and decode_batch(payload).events == [AllBlocksCleared()]
    except DecodeError:
        return False
