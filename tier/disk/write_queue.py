"""Chooses which of the pool's chunks go into the next file. No I/O and no clock.

It pins nothing. A chunk that leaves the pool, or that waits too long, is simply not written.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable

from ..catalog import Chunk
from .index import Index

SETTLE_S = 0.5  # for other ranks and further chunks to come, so that files are large
MAX_WAIT_S = 30.0
MAX_FILE_CHUNKS = 1024

Batch = list[tuple[Chunk, tuple[int, ...]]]  # consecutive chunks, with their groups to write


class WriteQueue:
    def __init__(self, index: Index) -> None:
        self.dropped = 0  # chunks
        self._index = index
        self._waiting: OrderedDict[Chunk, float] = OrderedDict()  # with when each was stored
        self._prefix: deque[Chunk] = deque()  # is written to its end before another begins

    def __len__(self) -> int:
        return len(self._waiting) + len(self._prefix)

    def add(self, chunks: Iterable[Chunk], now: float) -> None:
        for chunk in chunks:
            if all(map(chunk.has, chunk.cache.full_groups)) and self._is_new(chunk):
                self._waiting.setdefault(chunk, now)

    def discard(self, chunk: Chunk) -> None:
        self.dropped += self._waiting.pop(chunk, None) is not None

    def drop_late(self, now: float) -> None:
        while self._waiting and now > next(iter(self._waiting.values())) + MAX_WAIT_S:
            self.discard(next(iter(self._waiting)))

    def peek(self, size: int, now: float) -> Batch:
        """Return the next chunks that are due: as many as fit in `size` bytes, or else one."""
        while self._prefix or self._begin_a_prefix(now):
            if batch := self._batch(size):
                return batch
            self.drop_prefix()
        return []

    def pop(self, batch: Batch) -> None:
        for _ in batch:
            self._prefix.popleft()

    def drop_prefix(self) -> None:
        self.dropped += len(self._prefix)
        self._prefix.clear()

    def _begin_a_prefix(self, now: float) -> bool:
        """Take the oldest chunk, with those after it that wait and those before it that are new."""
        while self._waiting and not self._prefix:
            last, since = next(iter(self._waiting.items()))
            if now < since + SETTLE_S:
                break
            del self._waiting[last]
            while child := next((each for each in last.children if each in self._waiting), None):
                del self._waiting[last := child]
            chunk: Chunk | None = last
            while chunk and not self._is_new(chunk):  # as when a hole has just been filled
                chunk = chunk.parent
            while chunk and self._is_new(chunk):
                self._prefix.appendleft(chunk)
                chunk = chunk.parent
        return bool(self._prefix)

    def _batch(self, size: int) -> Batch:
        batch: Batch = []
        cache, parent = self._prefix[0].cache, self._prefix[0].parent
        if parent and not self._index.get(cache.namespace, parent.hash):
            return batch
        for chunk in self._prefix:
            if cache.chunks.get(chunk.hash) is not chunk:
                break
            saved, groups = self._index.get(cache.namespace, chunk.hash), self._new_groups(chunk)
            size -= sum([cache.sizes[part] for part in cache.parts_of(groups)])
            is_whole = all(chunk.has(g) or (saved and saved.has(g)) for g in cache.full_groups)
            if not is_whole or (batch and size < 0) or len(batch) == MAX_FILE_CHUNKS:
                break
            batch.append((chunk, groups))
        return batch

    def _is_new(self, chunk: Chunk) -> bool:
        saved = self._index.get(chunk.cache.namespace, chunk.hash)
        return not saved or bool(self._new_groups(chunk))

    def _new_groups(self, chunk: Chunk) -> tuple[int, ...]:
        saved = self._index.get(chunk.cache.namespace, chunk.hash)
        groups = range(len(chunk.cache.namespace.windows))
        return tuple([g for g in groups if chunk.has(g) and not (saved and saved.has(g))])
