"""Batches from inbound publishers: pods that connect to us, with the topic `kv@POD@MODEL`.

A publisher's batches wait here until it has a subscription.
"""

import re
from typing import NamedTuple

from ...decoder.records import BatchRecord
from .wire import is_batch

TOPIC_PREFIX = "kv@"
WAIT_S = 30.0
MAX_PUBLISHERS = 4096
MAX_BYTES = 64 << 20
BATCH_BYTES = 128  # of memory, besides its payload
_TOPIC = re.compile(rb"kv@[!-?A-~]{1,253}@[ -~]{1,512}")


class InboundPublisher(NamedTuple):
    topic: str
    dp_rank: int

    @property
    def pod(self) -> str:
        return self.topic.split("@", 2)[1]

    @property
    def model(self) -> str:
        return self.topic.split("@", 2)[2]


class _Waiting(NamedTuple):
    until: float
    batches: list[tuple[int, bytes]]


def publisher_of(frames: list[bytes]) -> InboundPublisher | None:
    if len(frames) != 3 or not is_batch(frames) or not _TOPIC.fullmatch(frames[0]):
        return None
    return InboundPublisher(frames[0].decode(), BatchRecord("", 0, frames[2]).rank() or 0)


class Inbox:
    def __init__(self) -> None:
        self._waiting: dict[InboundPublisher, _Waiting] = {}
        self._size = 0

    def keep(self, publisher: InboundPublisher, seq: int, payload: bytes, now: float) -> None:
        """Keep the batch if there is room. Otherwise the sequencer will see a gap."""
        if publisher not in self._waiting and len(self._waiting) < MAX_PUBLISHERS:
            self._waiting[publisher] = _Waiting(now + WAIT_S, [])
        if publisher in self._waiting and self._size < MAX_BYTES:
            self._waiting[publisher].batches.append((seq, payload))
            self._size += len(payload) + BATCH_BYTES

    def take(self, publisher: InboundPublisher) -> list[tuple[int, bytes]]:
        batches = self._waiting.pop(publisher, _Waiting(0, [])).batches
        self._size -= sum(len(payload) + BATCH_BYTES for _, payload in batches)
        return batches

    def publishers(self, now: float) -> list[InboundPublisher]:
        for publisher in [each for each, waiting in self._waiting.items() if waiting.until < now]:
            self.take(publisher)
        return list(self._waiting)
