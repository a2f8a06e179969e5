"""The two ways in which KV bytes get between an engine and the pool."""

import select
from collections.abc import Sequence

from .pages import Pages, Transfer
from .pool import fetch_pool
from .protocol import TierError


class SharedMemory:
    """The transport by which an engine copies straight to and from the pool."""

    def __init__(self, pages: Pages, pool_path: str, timeout_s: float) -> None:
        self._pages = pages
        self._pool_socket, self.mapping_id, mapping = fetch_pool(pool_path, timeout_s)
        self._pool = memoryview(mapping)
        pages.attach(self._pool)

    def put(self, transfers: Sequence[Transfer]) -> list[memoryview]:
        self._pages.copy(transfers, self._pool, to_pool=True)
        return []

    def get(self, transfers: Sequence[Transfer], frames: list[memoryview]) -> None:
        self._pages.copy(transfers, self._pool, to_pool=False)

    def is_broken(self) -> bool:
        poller = select.poll()
        poller.register(self._pool_socket, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        """Unmap the pool. Its socket closes last, as the server then gives our slots to others."""
        self._pages.detach()
        del self._pool  # unmapped with the last reference
        self._pool_socket.close()


class Inline:
    """The transport by which the KV bytes travel in the messages."""

    mapping_id: bytes | None = None

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._buffer = memoryview(bytearray())  # kept, since fresh memory is slow to fault in

    def put(self, transfers: Sequence[Transfer]) -> list[memoryview]:
        """Copy the blocks into a buffer, and return the frames that must go with the commit."""
        packed, size = _end_to_end(transfers)
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        self._pages.copy(packed, self._buffer, to_pool=True)
        return [self._buffer[:size]]

    def get(self, transfers: Sequence[Transfer], frames: list[memoryview]) -> None:
        packed, size = _end_to_end(transfers)
        if [len(frame) for frame in frames] != [size]:
            raise TierError(f"the reply does not have the {size} bytes that it should")
        self._pages.copy(packed, frames[0], to_pool=False)

    def is_broken(self) -> bool:
        return False

    def close(self) -> None:
        pass


Transport = SharedMemory | Inline


def _end_to_end(transfers: Sequence[Transfer]) -> tuple[list[Transfer], int]:
    packed, size = [], 0
    for transfer in transfers:
        length = sum([length for _, length in transfer.slot])
        packed.append(Transfer(transfer.group, transfer.blocks, ((size, length),)))
        size += length
    return packed, size
