"""A lease is the chunks and slots that a client holds from prepare to commit. No I/O, no clock.

A lease that runs out lets go of its chunks, so that others may store or evict them. But nothing
can stop a slow writer, so its slots go to nobody else until it sends again or is known to be gone.
"""

from collections import Counter
from itertools import zip_longest

from .catalog import Catalog, Chunk
from .protocol import Slot


class Lease:
    def __init__(self, catalog: Catalog, deadline: float, *, writes: bool) -> None:
        self.deadline, self.writes = deadline, writes
        self.has_expired = False
        self.slots: list[Slot] = []  # to be copied, in order
        self.chunks: list[Chunk] = []  # pinned, parents first
        self._catalog = catalog
        self._reserved: list[tuple[Chunk, int]] = []

    @property
    def size(self) -> int:
        return sum([length for slot in self.slots for _, length in slot])

    def pin(self, chunk: Chunk) -> None:
        chunk.pins += 1
        self.chunks.append(chunk)

    def reserve(self, chunk: Chunk, part: int, length: int) -> Slot:
        slot = chunk.slots[part] = self._catalog.take(length)
        self._reserved.append((chunk, part))
        self.slots.append(slot)
        return slot

    def pin_all(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.pins += 1
        self.chunks += chunks

    def unpin_last(self) -> None:
        self._catalog.unpin(self.chunks.pop())

    def reserve_all(self, parts: list[tuple[Chunk, int]], lengths: list[int]) -> list[Slot]:
        """Like `reserve` for each of the parts, but those of one length are allocated together."""
        taken = {length: iter(self._take(length, n)) for length, n in Counter(lengths).items()}
        slots = list(map(next, map(taken.__getitem__, lengths)))
        for (chunk, part), slot in zip(parts, slots, strict=True):
            chunk.slots[part] = slot
        self._reserved += parts
        self.slots += slots
        return slots

    def commit(self) -> None:
        for chunk, part in self._reserved:
            chunk.ready[part] = True
        for chunk, after in zip_longest(self.chunks, self.chunks[1:]):
            if after is not None and after.parent is chunk:
                chunk.pins -= 1  # using a prefix need only touch its last chunk
            else:
                self._catalog.unpin(chunk)

    def expire(self) -> None:
        if self.has_expired:
            return
        self.has_expired = True
        for chunk, part in self._reserved:
            chunk.slots[part] = None
        for chunk in reversed(self.chunks):
            self._catalog.unpin(chunk)
            if not (chunk.pins or chunk.children or chunk.announced or any(chunk.ready)):
                self._catalog.remove(chunk)
        self.chunks, self._reserved = [], []

    def abandon(self) -> None:
        """End the lease without a commit, once the client will touch none of its slots again."""
        self.expire()
        while self.writes and self.slots:
            self._catalog.allocator.release(self.slots.pop())

    def _take(self, length: int, count: int) -> list[Slot]:
        slots = self._catalog.allocator.take_whole(length, count)
        return slots + [self._catalog.take(length) for _ in range(count - len(slots))]
