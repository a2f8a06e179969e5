"""The scheduler's side of a connector: what to load and store. It knows nothing of vLLM's classes.

A chunk is offered in the step that completes it. What the engine had cached already is offered
too if the tier lacks it, since a chunk cannot be stored without the ones before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..cext.fold import unfold_range
from .client import Client, Piece
from .pages import Blocks
from .protocol import Content

BlockIds = tuple[list[int], ...]  # a request's, one list for each group
NULL_BLOCK = 0  # stands in the list for a block that the group does not need


class Sequenced(Protocol):
    """A request, in chunks."""

    @property
    def num_tokens(self) -> int: ...

    def hashes(self, start: int, stop: int) -> list[bytes]:
        """Fewer, where the tokens are not known yet."""

    def content(self, chunk: int) -> Content: ...


class State(NamedTuple):
    """A mamba state that the engine has kept. Its block cannot be found by position."""

    group: int
    block: int
    tokens: int  # a multiple of the chunk


class Store(NamedTuple):
    parent: bytes | None
    pieces: list[Piece]
    contents: list[Content]


@dataclass
class Progress:
    """One request's. Its connector keeps it until the request ends."""

    request: Sequenced
    local: int = 0  # tokens that the engine had, at the last lookup
    offered: int = 0  # chunks
    has_failed: bool = False  # a load; asked to try again, the engine would spin


class Planner:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._namespace = client.namespace
        self._size = client.namespace.block_size

    def match(self, progress: Progress, local: int) -> int:
        """The tokens that the tier adds to the engine's own hit."""
        margin = max(1, self._namespace.layout.lookahead)
        hashes = progress.request.hashes(
            0, max(0, progress.request.num_tokens - margin) // self._size
        )
        progress.local = local
        if not hashes:
            return 0
        found = self._client.look_up(hashes)
        hit = 0 if progress.has_failed else found.hit
        progress.offered = min(found.known, max(hit, local // self._size))
        return max(0, hit * self._size - local)

    def load(self, progress: Progress, block_ids: BlockIds, external: int) -> list[Piece] | None:
        """None if the engine expects a block that the tier does not keep."""
        local, end = progress.local, progress.local + external
        first, hit = local // self._size, end // self._size
        pieces = [Piece(each, {}) for each in progress.request.hashes(first, hit)]
        for number, group in enumerate(self._namespace.layout.groups):
            held = local // group.block_size  # these may be shared with other requests
            ids = block_ids[number][held : end // group.block_size]
            unfilled = len(ids) - ids.count(NULL_BLOCK)
            start, stop = unfold_range(hit, self._namespace.windows[number])
            for chunk in range(max(start, first), stop):
                places = self._places(number, chunk)
                blocks = [(ids[at - held] or None) if at >= held else None for at in places]
                if any(blocks):
                    pieces[chunk - first].blocks[number] = blocks
                    unfilled -= len(blocks) - blocks.count(None)
            if unfilled:
                return None
        return [piece for piece in pieces if piece.blocks]

    def is_due(self, progress: Progress, computed: int) -> bool:
        return computed // self._size > progress.offered

    def store(
        self, progress: Progress, block_ids: BlockIds, computed: int, states: Sequence[State] = ()
    ) -> Store | None:
        """`computed` counts the tokens of the step that the store will follow."""
        fresh, request = progress.offered, progress.request
        start = min([fresh, *(state.tokens // self._size - 1 for state in states)])
        hashes = request.hashes(start, computed // self._size)
        if not hashes or self._client.transport is None:
            return None
        chunks = range(start, start + len(hashes))
        pieces = [
            Piece(each, self._by_position(block_ids, chunk) if chunk >= fresh else {})
            for each, chunk in zip(hashes, chunks, strict=True)
        ]
        for state in states:
            if (chunk := state.tokens // self._size - 1) in chunks:
                pieces[chunk - start].blocks[state.group] = [state.block]
        progress.offered = max(fresh, chunks.stop)
        parent = request.hashes(start - 1, start)[0] if start else None
        return Store(parent, pieces, [request.content(chunk) for chunk in chunks])

    def _by_position(self, block_ids: BlockIds, chunk: int) -> dict[int, Blocks]:
        """Each attention group that still has the chunk's blocks."""
        found: dict[int, Blocks] = {}
        for number, group in enumerate(self._namespace.layout.groups):
            places = self._places(number, chunk)
            blocks = block_ids[number][places.start : places.stop]
            if group.kind != "mamba" and len(blocks) == len(places) and NULL_BLOCK not in blocks:
                found[number] = blocks
        return found

    def _places(self, group: int, chunk: int) -> range:
        stop = (chunk + 1) * self._size // self._namespace.layout.groups[group].block_size
        return range(stop - self._namespace.pages[group], stop)


def blocks_in(pieces: Sequence[Piece]) -> list[int]:
    return [block for piece in pieces for each in piece.blocks.values() for block in each if block]
