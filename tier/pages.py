"""Gives the tier's client access to an engine's KV pages."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from ..cext.page_copy import Pager
from .protocol import Slot

Blocks = Sequence[int | None]  # one group's, of one chunk; None is one to leave alone


class Transfer(Struct, frozen=True, gc=False):
    group: int
    blocks: Blocks
    slot: Slot


class Region(NamedTuple):
    """A stretch of memory in which each block has `length` consecutive bytes."""

    memory: memoryview
    offset: int
    stride: int
    length: int


class Pages(Protocol):
    def copy(self, transfers: Sequence[Transfer], pool: memoryview, *, to_pool: bool) -> None:
        """Copy blocks to or from the pool. Once it returns or raises, nothing touches the pool."""

    def attach(self, pool: memoryview) -> None:
        """Prepare for copies with the shared pool, which has just been mapped."""
        return

    def detach(self) -> None:
        """Undo `attach`, because the pool is about to be unmapped."""
        return


class HostPages(Pages):
    """Pages in this process's memory. `regions` has a list for each group."""

    def __init__(self, regions: Sequence[Sequence[Region]], blocks: int) -> None:
        self._pagers = [Pager(each, blocks) for each in regions]

    def copy(self, transfers: Sequence[Transfer], pool: memoryview, *, to_pool: bool) -> None:
        for group in {each.group for each in transfers}:
            own = [each for each in transfers if each.group == group]
            blocks = [block for each in own for block in each.blocks]
            spans = [span for each in own for span in each.slot]
            self._pagers[group].copy(blocks, pool, spans, to_pool)
