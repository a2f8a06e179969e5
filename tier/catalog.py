"""Which chunks the pool holds, and which goes next. No I/O and no clock.

The invariants:
- A chunk exists only while its parent does. So eviction takes prefixes from their ends, and what
  is left of one stays usable.
- A chunk goes whole, with all its groups and ranks, and never while it is pinned.
- `_order` is oldest first. A chunk whose turn comes while it has children or pins leaves `_order`
  until it is next used, or its last child goes. So using a prefix need only touch its last chunk.
"""

from collections import OrderedDict
from collections.abc import Callable

from ..cext.fold import fold, found_in, highest_set_bit
from .layout import Namespace
from .protocol import Content, Found, Slot
from .space import GRAIN, Space


class Chunk:
    """Its parts are numbered `group * copies + copy`."""

    __slots__ = (
        *("announced", "children", "content", "hash", "parent"),
        *("pins", "ready", "shelf", "slots"),
    )

    def __init__(self, shelf: "Shelf", hash: bytes, parent: "Chunk | None", content: Content):
        self.shelf, self.hash, self.parent, self.content = shelf, hash, parent, content
        self.children: set[Chunk] = set()
        self.slots: list[Slot | None] = [None] * shelf.parts  # being written, or ready
        self.ready = bytearray(shelf.parts)
        self.pins = 0
        self.announced: tuple[int, ...] = ()  # groups

    def has(self, group: int) -> bool:
        """On every rank. A group beyond the layout's has no parts, and so lacks none."""
        copies = self.shelf.namespace.copies
        return self.ready.find(0, group * copies, (group + 1) * copies) < 0


class Shelf:
    """One namespace's chunks, parents before their children."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.parts = len(namespace.windows) * namespace.copies
        self.chunks: dict[bytes, Chunk] = {}

    def fold(self, run: list[Chunk]) -> Found:
        """`run` starts at a prompt's first chunk."""
        windows, copies = self.namespace.windows, self.namespace.copies
        found = found_in([chunk.ready for chunk in run], len(windows), copies)
        hit = highest_set_bit(fold(found, len(run), copies, windows)) + 1
        full = [group for group, window in enumerate(windows) if not window]
        gaps = (j for j in range(hit, len(run)) if not all(map(run[j].has, full)))
        return Found(hit, next(gaps, len(run)))


class Catalog:
    def __init__(self, size: int, on_removal: Callable[[Chunk], None]) -> None:
        self.space = Space(size)
        self.evictions = 0
        self._on_removal = on_removal
        self._order: OrderedDict[Chunk, None] = OrderedDict()
        self._room_for_chunks = size // GRAIN  # those without bytes must be bounded too

    def add(
        self, shelf: Shelf, hash: bytes, parent: Chunk | None, content: Content
    ) -> Chunk | None:
        """An empty chunk, if there is room. The parent must be pinned."""
        if not (self._room_for_chunks or self._evict()):
            return None
        chunk = shelf.chunks[hash] = Chunk(shelf, hash, parent, content)
        self._room_for_chunks -= 1
        if parent:
            parent.children.add(chunk)
        return chunk

    def make_room(self, length: int) -> bool:
        while self.space.free < length:
            if not self._evict():
                return False
        return True

    def take(self, length: int) -> Slot:
        """After `make_room`."""
        while self.space.is_cramped(length) and self._evict():
            pass
        return self.space.take(length)

    def touch(self, chunk: Chunk) -> None:
        self._order[chunk] = None
        self._order.move_to_end(chunk)

    def unpin(self, chunk: Chunk) -> None:
        chunk.pins -= 1
        self.touch(chunk)

    def remove(self, chunk: Chunk) -> None:
        """It must have neither children nor pins."""
        del chunk.shelf.chunks[chunk.hash]
        self._order.pop(chunk, None)
        self._room_for_chunks += 1
        for slot in filter(None, chunk.slots):
            self.space.give_back(slot)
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
