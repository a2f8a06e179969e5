"""Tracks the chunks in the pool, and evicts the least recently used. No I/O and no clock.

The invariants:
- A chunk exists only while its parent does. So eviction takes prefixes from their ends, and what
  is left of one stays usable.
- A chunk goes whole, with all its groups and ranks, and never while it is pinned.
- `_order` is oldest first. A chunk that reaches its front with children or pins leaves `_order`
  until it is next used, or its last child goes. So using a prefix need only touch its last chunk.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from ..cext.fold import fold, found_in, highest_set_bit
from .allocator import ALIGNMENT, Allocator
from .layout import Namespace
from .protocol import Content, Found, Slot

TOKEN_BYTES = 4


class Chunk:
    """The KV of one chunk of tokens. Its parts are numbered `group * copies + copy`."""

    __slots__ = (
        *("announced", "children", "content", "hash", "parent"),
        *("pins", "ready", "cache", "slots"),
    )

    def __init__(
        self, cache: "NamespaceCache", hash: bytes, parent: "Chunk | None", content: Content
    ):
        self.cache, self.hash, self.parent, self.content = cache, hash, parent, content
        self.children: set[Chunk] = set()
        self.slots: list[Slot | None] = [None] * cache.parts  # being written, or ready
        self.ready = bytearray(cache.parts)
        self.pins = 0
        self.announced: tuple[int, ...] = ()  # groups

    def has(self, group: int) -> bool:
        """Return whether every rank has the group. One beyond the layout's always counts."""
        copies = self.cache.namespace.copies
        return self.ready.find(0, group * copies, (group + 1) * copies) < 0


class NamespaceCache:
    """One namespace's chunks."""

    medium = "CPU"  # in its events

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.parts = len(namespace.windows) * namespace.copies
        self.chunks: dict[bytes, Chunk] = {}
        ranks = range(0, namespace.world_size, namespace.world_size // namespace.copies)
        by_group = zip(*map(namespace.part_bytes, ranks), strict=True)
        self.sizes = [size for group in by_group for size in group]  # of each part
        self.token_bytes = TOKEN_BYTES * (namespace.block_size + namespace.layout.lookahead)
        self.full_groups = [group for group, window in enumerate(namespace.windows) if not window]

    def in_order(self) -> Iterable[Chunk]:
        """Return all chunks, parents before their children."""
        return self.chunks.values()

    def parts_of(self, groups: Iterable[int]) -> list[int]:
        copies = self.namespace.copies
        return [group * copies + copy for group in groups for copy in range(copies)]

    def hit_in(self, rows: list[bytearray]) -> int:
        """Return the hit, given the parts that are ready in each chunk from a prompt's start."""
        windows, copies = self.namespace.windows, self.namespace.copies
        found = found_in(rows, len(windows), copies)
        return highest_set_bit(fold(found, len(rows), copies, windows)) + 1

    def fold(self, run: list[Chunk]) -> Found:
        """Return the hit in `run`, the consecutive chunks from a prompt's start."""
        hit, full = self.hit_in([chunk.ready for chunk in run]), self.full_groups
        gaps = (j for j in range(hit, len(run)) if not all(map(run[j].has, full)))
        return Found(hit, next(gaps, len(run)))


class Catalog:
    def __init__(self, size: int, on_removal: Callable[[Chunk], None]) -> None:
        self.allocator = Allocator(size)
        self.evictions = 0
        self._on_removal = on_removal
        self._order: OrderedDict[Chunk, None] = OrderedDict()
        self._chunks_left = size // ALIGNMENT  # those without bytes must be bounded too

    def add(
        self, cache: NamespaceCache, hash: bytes, parent: Chunk | None, content: Content
    ) -> Chunk | None:
        """Return a new empty chunk, or None if none can be evicted for it. Pin the parent first."""
        if not (self._chunks_left or self._evict()):
            return None
        chunk = cache.chunks[hash] = Chunk(cache, hash, parent, content)
        self._chunks_left -= 1
        if parent:
            parent.children.add(chunk)
        return chunk

    def ensure_free(self, length: int) -> bool:
        while self.allocator.free_bytes < length:
            if not self._evict():
                return False
        return True

    def take(self, length: int) -> Slot:
        """Return a slot of `length` bytes, which `ensure_free` must have freed."""
        while self.allocator.is_fragmented(length) and self._evict():
            pass
        return self.allocator.take(length)

    def touch(self, chunk: Chunk) -> None:
        self._order[chunk] = None
        self._order.move_to_end(chunk)

    def unpin(self, chunk: Chunk) -> None:
        chunk.pins -= 1
        self.touch(chunk)

    def remove(self, chunk: Chunk) -> None:
        """Remove a chunk that has neither children nor pins, and free its slots."""
        del chunk.cache.chunks[chunk.hash]
        self._order.pop(chunk, None)
        self._chunks_left += 1
        for slot in filter(None, chunk.slots):
            self.allocator.release(slot)
        if parent := chunk.parent:
            parent.children.remove(chunk)
            if not parent.children and parent not in self._order:
                self._order[parent] = None
                self._order.move_to_end(parent, last=False)
        self._on_removal(chunk)

    def _evict(self) -> bool:
        while self._order:
            chunk, _ = self._order.popitem(last=False)
            if not (chunk.children or chunk.pins):
                self.remove(chunk)
                self.evictions += 1
                return True
        return False
