"""An engine's KV pages, as the client sees them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..cext.page_copy import Pager
from .protocol import Slot

Blocks = Sequence[int | None]  # one group's, of one chunk; None is one to leave alone


class Move(NamedTuple):
    group: int
    blocks: Blocks
    slot: Slot


class Region(NamedTuple):
    """Where each block has one run of bytes."""

    memory: memoryview
    offset: int
    stride: int
    length: int


class Pages(Protocol):
    def copy(self, moves: Sequence[Move], pool: memoryview, *, to_pool: bool) -> None:
        """When it returns or raises, nothing is touching the pool any more."""

    def attach(self, pool: memoryview) -> None:
        """The shared pool has been mapped."""
        return

    def detach(self) -> None:
        """It is about to be unmapped."""
        return


class HostPages(Pages):
    """Pages in this process's memory. `regions` has a list for each group."""

    def __init__(self, regions: Sequence[Sequence[Region]], blocks: int) -> None:
        self._pagers = [Pager(each, blocks) for each in regions]

    def copy(self, moves: Sequence[Move], pool: memoryview, *, to_pool: bool) -> None:
        for group, blocks, slot in moves:
            self._pagers[group].copy(blocks, pool, slot, to_pool)
