"""The two ways in which KV bytes get between an engine and the pool."""

import select
from collections.abc import Sequence

from .pages import Move, Pages
from .pool import fetch_pool
from .protocol import TierError


class SharedMemory:
    """The engine copies straight to and from the pool."""

    def __init__(self, pages: Pages, door: str, timeout_s: float) -> None:
        self._pages = pages
        self._door, self.ticket, mapping = fetch_pool(door, timeout_s)
        self._pool = memoryview(mapping)
        pages.attach(self._pool)

    def put(self, moves: Sequence[Move]) -> list[memoryview]:
        self._pages.copy(moves, self._pool, to_pool=True)
        return []

    def get(self, moves: Sequence[Move], frames: list[memoryview]) -> None:
        self._pages.copy(moves, self._pool, to_pool=False)

    def is_broken(self) -> bool:
        poller = select.poll()
        poller.register(self._door, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        """The door goes last: the server then gives our slots to others."""
        self._pages.detach()
        del self._pool  # unmapped with the last reference
        self._door.close()


class Inline:
    """The bytes travel in the messages."""

    ticket: bytes | None = None

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._buffer = memoryview(bytearray())  # kept, since fresh memory is slow to fault in

    def put(self, moves: Sequence[Move]) -> list[memoryview]:
        """Copy the blocks into a buffer, and return the frames that must go with the commit."""
        packed, size = _end_to_end(moves)
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        self._pages.copy(packed, self._buffer, to_pool=True)
        return [self._buffer[:size]]

    def get(self, moves: Sequence[Move], frames: list[memoryview]) -> None:
        packed, size = _end_to_end(moves)
        if [len(frame) for frame in frames] != [size]:
            raise TierError(f"the reply does not have the {size} bytes that it should")
        self._pages.copy(packed, frames[0], to_pool=False)

    def is_broken(self) -> bool:
        return False

    def close(self) -> None:
        pass


Transport = SharedMemory | Inline


def _end_to_end(moves: Sequence[Move]) -> tuple[list[Move], int]:
    packed, size = [], 0
    for move in moves:
        length = sum([length for _, length in move.slot])
        packed.append(move._replace(slot=((size, length),)))
        size += length
    return packed, size
