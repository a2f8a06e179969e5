"""Batches from pods that connect to us, and name themselves in the topic `kv@POD@MODEL`.

Until a feed is made for a sender, its batches wait here.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ...decoder.records import BatchRecord
from .wire import is_batch

TOPIC_PREFIX = "kv@"
WAIT_S = 30.0
MAX_SENDERS = 4096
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


@dataclass
class _Waiting:
    until: float
    batches: list[tuple[int, bytes]] = field(default_factory=list)


def sender_of(frames: list[bytes]) -> InboundPublisher | None:
    if len(frames) != 3 or not is_batch(frames) or not _TOPIC.fullmatch(frames[0]):
        return None
    return InboundPublisher(frames[0].decode(), BatchRecord("", 0, frames[2]).rank() or 0)


class Inbox:
    def __init__(self) -> None:
        self._waiting: dict[InboundPublisher, _Waiting] = {}
        self._size = 0

    def keep(self, sender: InboundPublisher, seq: int, payload: bytes, now: float) -> None:
        """What there is no room for becomes a gap."""
        if sender not in self._waiting and len(self._waiting) < MAX_SENDERS:
            self._waiting[sender] = _Waiting(now + WAIT_S)
        if sender in self._waiting and self._size < MAX_BYTES:
            self._waiting[sender].batches.append((seq, payload))
            self._size += len(payload) + BATCH_BYTES

    def take(self, sender: InboundPublisher) -> list[tuple[int, bytes]]:
        batches = self._waiting.pop(sender, _Waiting(0)).batches
        self._size -= sum(len(payload) + BATCH_BYTES for _, payload in batches)
        return batches

    def senders(self, now: float) -> list[InboundPublisher]:
        for sender in [each for each, waiting in self._waiting.items() if waiting.until < now]:
            self.take(sender)
        return list(self._waiting)
