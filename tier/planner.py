"""Plans a connector's loads and stores in the scheduler. It knows nothing of vLLM's classes.

A chunk is offered in the step that completes it. What the engine had cached already is offered
too if the tier lacks it, since a chunk cannot be stored without the ones before it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..cext.fold import unfold_range
from .client import ChunkBlocks, Client
from .pages import Blocks
from .protocol import Content, Found, Wait
from .rates import PrefillRate

BlockIds = tuple[list[int], ...]  # a request's, one list for each group
NULL_BLOCK = 0  # stands in the list for a block that the group does not need


class ChunkedRequest(Protocol):
    """A request whose tokens are divided into chunks."""

    @property
    def num_tokens(self) -> int: ...

    def hashes(self, start: int, stop: int) -> list[bytes]:
        """Return the hashes of those chunks, or fewer if their tokens are not known yet."""

    def content(self, chunk: int) -> Content: ...


class MambaState(NamedTuple):
    """A mamba state that the engine has kept. Its block cannot be found by position."""

    group: int
    block: int
    tokens: int  # a multiple of the chunk


class Store(NamedTuple):
    parent: bytes | None
    chunks: list[ChunkBlocks]
    contents: list[Content]


@dataclass
class Progress:
    """How far one request is loaded and stored. The connector keeps it until the request ends."""

    request: ChunkedRequest
    pull_from: str | None = None  # another tier, as the request names it
    local: int = 0  # tokens that the engine had, at the last lookup
    offered: int = 0  # chunks
    has_failed: bool = False  # a load; asked to try again, the engine would spin
    fetch: int | None = None  # the number of its fetch from disk or a peer; it gets only one
    waits_until: float = 0.0  # for that fetch


class Planner:
    def __init__(self, client: Client) -> None:
        self.prefill_rate = PrefillRate()
        self._client = client
        self._namespace = client.namespace
        self._size = client.namespace.block_size

    def match(self, progress: Progress, local: int) -> int | None:
        """Return the tokens that the tier adds to the engine's own hit, or None to be asked again.

        The request then waits for a fetch, and the engine goes on with others.
        """
        if progress.fetch is not None and time.monotonic() < progress.waits_until:
            if self._client.is_fetching(progress.fetch):
                return None
            progress.waits_until = 0.0
        margin = max(1, self._namespace.layout.lookahead)
        hashes = progress.request.hashes(
            0, max(0, progress.request.num_tokens - margin) // self._size
        )
        progress.local = local
        if not hashes:
            return 0
        found = self._look_up(progress, hashes)
        if isinstance(found, Wait):
            progress.fetch, progress.waits_until = found.number, time.monotonic() + found.seconds
            return None
        hit = 0 if progress.has_failed else found.hit
        progress.offered = min(found.known, max(hit, local // self._size))
        return max(0, hit * self._size - local)

    def load(
        self, progress: Progress, block_ids: BlockIds, external: int
    ) -> list[ChunkBlocks] | None:
        """Return the chunks to load, or None if the engine expects a block that the tier lacks."""
        local, end = progress.local, progress.local + external
        first, hit = local // self._size, end // self._size
        chunks = [ChunkBlocks(each, {}) for each in progress.request.hashes(first, hit)]
        for number, group in enumerate(self._namespace.layout.groups):
            cached = local // group.block_size  # these may be shared with other requests
            ids = block_ids[number][cached : end // group.block_size]
            unfilled = len(ids) - ids.count(NULL_BLOCK)
            start, stop = unfold_range(hit, self._namespace.windows[number])
            for chunk in range(max(start, first), stop):
                places = self._places(number, chunk)
                blocks = [(ids[at - cached] or None) if at >= cached else None for at in places]
                if any(blocks):
                    chunks[chunk - first].blocks[number] = blocks
                    unfilled -= len(blocks) - blocks.count(None)
            if unfilled:
                return None
        return [each for each in chunks if each.blocks]

    def is_due(self, progress: Progress, computed: int) -> bool:
        return computed // self._size > progress.offered

    def store(
        self,
        progress: Progress,
        block_ids: BlockIds,
        computed: int,
        states: Sequence[MambaState] = (),
    ) -> Store | None:
        """Return what to store after a step, if anything. `computed` includes that step."""
        fresh, request = progress.offered, progress.request
        start = min([fresh, *(state.tokens // self._size - 1 for state in states)])
        hashes = request.hashes(start, computed // self._size)
        if not hashes or self._client.transport is None:
            return None
        numbers = range(start, start + len(hashes))
        chunks = [
            ChunkBlocks(each, self._by_position(block_ids, chunk) if chunk >= fresh else {})
            for each, chunk in zip(hashes, numbers, strict=True)
        ]
        for state in states:
            if (chunk := state.tokens // self._size - 1) in numbers:
                chunks[chunk - start].blocks[state.group] = [state.block]
        progress.offered = max(fresh, numbers.stop)
        parent = request.hashes(start - 1, start)[0] if start else None
        return Store(parent, chunks, [request.content(chunk) for chunk in numbers])

    def _look_up(self, progress: Progress, hashes: list[bytes]) -> Found | Wait:
        if progress.has_failed or progress.fetch is not None:
            return self._client.look_up(hashes)
        rate = self.prefill_rate.tokens_per_s(progress.request.num_tokens - progress.local)
        return self._client.fetch(hashes, progress.local, rate, progress.pull_from)

    def _by_position(self, block_ids: BlockIds, chunk: int) -> dict[int, Blocks]:
        """Return the chunk's blocks in each attention group that still has them."""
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


def blocks_in(chunks: Sequence[ChunkBlocks]) -> list[int]:
    return [block for chunk in chunks for each in chunk.blocks.values() for block in each if block]
