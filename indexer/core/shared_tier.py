"""`TierCache`: what a shared cache tier holds, for the pods that use it.

A tier's stream has a topic for each namespace. Each gets a seat in the index, once however many
pods share it. The connector loads a tier's hit only if it is the longer, so a pod's hit is the
greater of its own and its tier's.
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
        self._seats: dict[bytes, PodCache] = {}  # by topic; likewise
        self._rivals: Counter[str] = Counter()  # namespaces, by model

    def blocks(self, model: str | None) -> int:
        """Parts of chunks that it holds for the model, summed over groups."""
        return sum(
            sum(seat.blocks.values()) for seat in self._seats.values() if seat.model == model
        )

    def problem(self, model: str | None) -> str | None:
        if not self.is_reachable():
            return f"no event comes from its tier {self.name}, so that gets no credit"
        if model is None or self._rivals[model] < 2:
            return None
        return (
            f"its tier {self.name} has {self._rivals[model]} namespaces for the model {model!r}, "
            "so none gets credit; give pods that differ in weights, KV type, layout or release "
            "different model names, or tiers of their own"
        )

    def apply(self, topic: bytes, payload: bytes) -> None:
        """Apply one batch. A malformed one raises `DecodeError` and changes nothing."""
        if not self._try_apply(topic, payload):
            raise self.fault_in(with_topic(topic, payload))

    def apply_some(self, messages: list[bytes]) -> tuple[int, bool]:
        """As `PodCache.apply_some`, of what `with_topic` gives."""
        for taken, message in enumerate(messages, 1):
            if not self._try_apply(*split_topic(message)):
                return taken, False
        return len(messages), True

    def fault_in(self, message: bytes) -> DecodeError:
        topic, payload = split_topic(message)
        if _parse(topic):
            return PodCache.fault_in(payload)
        return DecodeError(f"the topic {topic[:80]!r} is not a tier's; is it a pod's endpoint?")

    def clear(self, *, keep_layout: bool = False) -> None:
        for topic in self._seats:
            self._end(topic)

    def save(self, last_seq: int) -> list[SavedPod]:
        """Each namespace as if it were a pod, whose name is its topic in hexadecimal."""
        return [
            SavedPod(topic.hex(), 0, seat.model, last_seq, 0, False, seat.save())
            for topic, seat in self._seats.items()
        ]

    def load(self, namespaces: Iterable[SavedPod]) -> None:
        """Raises `ValueError` unless they are as `save` gives them."""
        self.clear()
        for saved in namespaces:
            if not (about := _parse(topic := bytes.fromhex(saved.name))) or topic in self._seats:
                raise ValueError("a namespace's name is not a tier's topic, or comes twice")
            self._begin(topic, about)
            self._seats[topic].load(saved.blocks)

    def _borrowers(self, model: str) -> list[PodCache]:
        if self._rivals[model] != 1 or not self.is_reachable():
            return []
        return [pod for pod in self.users if pod.model == model]

    def _try_apply(self, topic: bytes, payload: bytes) -> bool:
        if _ends_a_namespace(payload) and _parse(topic):
            if topic in self._seats:
                self._end(topic)
            return True
        if topic not in self._seats:
            if not (about := _parse(topic)) or len(self._seats) >= MAX_NAMESPACES:
                return bool(about)
            self._begin(topic, about)
        return self._seats[topic].try_apply(payload)

    def _begin(self, topic: bytes, about: TierTopic) -> None:
        self._rivals[about.model] += 1
        plan, borrowers = rules.shared_tier_plan(about), partial(self._borrowers, about.model)
        seat = self._index.add_lender(self.name, about.model, plan, borrowers)
        self._seats = self._seats | {topic: seat}
        if self._rivals[about.model] == 2:
            log.warning("pods of %r: %s", about.model, self.problem(about.model))

    def _end(self, topic: bytes) -> None:
        seat = self._seats[topic]
        self._index.remove_pod(seat)
        self._seats = {each: other for each, other in self._seats.items() if other is not seat}
        self._rivals -= Counter([seat.model])


def with_topic(topic: bytes, payload: bytes) -> bytes:
    """A `Sequencer` passes on only one string of bytes for each batch."""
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
