"""Brings a prefix into the pool from a source, if that is sooner than computing. No I/O, no clock.

A fetch is a store whose writer is the source: each of its reads holds a lease. The leases run out
when computing would have ended, and the engine then takes whatever hit the pool has.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..cext.fold import unfold_range
from ..decoder.tier_rates import FETCH_MARGIN
from .allocator import rounded
from .announcer import Announcer
from .catalog import Catalog, Chunk, NamespaceCache
from .leases import Lease
from .protocol import Fetch, FetchCounters, Wait
from .source import Cancel, Source, Wanted

READ_BYTES = 4 << 20  # the least under one lease, but for a fetch's last
MAX_READS = 64  # for one fetch, since the server answers nobody while it starts them
MAX_POOL_SHARE = 0.75  # for one prefix

_Needs = list[tuple[bytes, Chunk | None, list[int]]]  # each hash, the source's chunk, and its parts


@dataclass(eq=False)
class _Read:
    cache: NamespaceCache
    lease: Lease
    parts: list[Wanted] = field(default_factory=list)
    size: int = 0


class Fetcher:
    def __init__(self, catalog: Catalog, announcer: Announcer, lease_s: float) -> None:
        self.counters = FetchCounters()
        self._catalog, self._announcer, self._lease_s = catalog, announcer, lease_s
        self._reads: dict[
            int, tuple[_Read, Cancel]
        ] = {}  # those that are awaited, by rising number
        self._last = 0
        self._deadline = math.inf  # the first of theirs

    def start(
        self, source: Source, cache: NamespaceCache, lookup: Fetch, hit: int, now: float
    ) -> Wait | None:
        """Fetch what would add to the pool's `hit`, and return what to wait for, if anything."""
        found = source.find(cache.namespace, lookup.hashes)
        size = cache.namespace.block_size
        have = max(hit * size, lookup.own_tokens)
        if not (lookup.tokens_per_s and any(found[have // size :])):
            return None
        hashes = lookup.hashes[: self._most_chunks(cache)]
        reach = cache.hit_in(_parts_in_either(cache, hashes, found))
        if reach * size <= have:
            return None
        within_s = min((reach * size - have) / lookup.tokens_per_s, self._lease_s)
        needs = _needs(cache, hashes[:reach], found)
        length = sum([cache.sizes[part] for _, _, parts in needs for part in parts])
        if not source.can_read(length, FETCH_MARGIN * within_s, now):
            self.counters.declined_fetches += 1
            return None
        for read in self._reserve(
            cache, needs, max(READ_BYTES, length // MAX_READS), now + within_s
        ):
            self._last += 1
            cancel = source.read(read.parts, partial(self._finish, self._last, read), now)
            self._reads[self._last] = read, cancel
        self._deadline = min(self._deadline, now + within_s)
        self.counters.fetches += length > 0
        return Wait(self._last, within_s) if self._reads else None

    def has_ended(self, number: int) -> bool:
        """Return whether all reads up to that one have ended. A fetch may rely on earlier ones."""
        return next(iter(self._reads), number + 1) > number

    def on_time(self, now: float) -> None:
        if now >= self._deadline:
            self.counters.late_reads += self._give_up(lambda read: now >= read.lease.deadline)
            deadlines = (read.lease.deadline for read, _ in self._reads.values())
            self._deadline = min(deadlines, default=math.inf)

    def clear(self, cache: NamespaceCache) -> None:
        self._give_up(lambda read: read.cache is cache)

    def _most_chunks(self, cache: NamespaceCache) -> int:
        """Return the longest hit that the pool has room for."""
        room, each = MAX_POOL_SHARE * self._catalog.allocator.size, 0
        for group, window in enumerate(cache.namespace.windows):
            length = sum([rounded(cache.sizes[part]) for part in cache.parts_of([group])])
            room, each = room - window * length, each + (0 if window else length)
        return max(0, int(room // max(1, each)))

    def _reserve(
        self, cache: NamespaceCache, needs: _Needs, read_bytes: int, deadline: float
    ) -> list[_Read]:
        """Lease slots for the parts, for as many chunks as fit."""
        catalog, reads, parent = self._catalog, list[_Read](), None
        present = Lease(catalog, deadline, writes=False)  # so that making room evicts none of these
        for chunk in filter(None, (cache.chunks.get(hash) for hash, _, _ in needs)):
            present.pin(chunk)
        for hash, theirs, parts in needs:
            if not catalog.ensure_free(sum([rounded(cache.sizes[part]) for part in parts])):
                break
            own = cache.chunks.get(hash)
            if theirs and (parts or not own):
                if not (own := own or catalog.add(cache, hash, parent, theirs.content)):
                    break
                if not reads or reads[-1].size >= read_bytes:
                    reads.append(_Read(cache, Lease(catalog, deadline, writes=True)))
                read = reads[-1]
                read.lease.pin(own)
                for part in parts:
                    slot = read.lease.reserve(own, part, cache.sizes[part])
                    read.parts.append(Wanted(theirs, part, slot))
                    read.size += cache.sizes[part]
            parent = own
        present.commit()
        return reads

    def _finish(self, number: int, read: _Read, is_good: bool) -> None:
        self._reads.pop(number, None)
        if is_good and not read.lease.has_expired:
            read.lease.commit()
            self._announcer.stored(read.lease.chunks)
        else:
            read.lease.abandon()

    def _give_up(self, is_meant: Callable[[_Read], bool]) -> int:
        """End those reads' leases. Their slots come back only when the source is done with them."""
        numbers = [number for number, (read, _) in self._reads.items() if is_meant(read)]
        for read, cancel in map(self._reads.pop, reversed(numbers)):
            read.lease.expire()
            cancel()
        return len(numbers)


def _parts_in_either(
    cache: NamespaceCache, hashes: list[bytes], found: list[Chunk | None]
) -> list[bytearray]:
    """Return which parts the pool or the source has, of the leading chunks that either has."""
    rows = []
    for own, theirs in zip(map(cache.chunks.get, hashes), found, strict=False):
        if own and theirs and own.ready != theirs.ready:
            rows.append(bytearray(map(operator.or_, own.ready, theirs.ready)))
        elif either := own or theirs:
            rows.append(either.ready)
        else:
            break
    return rows


def _needs(cache: NamespaceCache, hashes: list[bytes], found: list[Chunk | None]) -> _Needs:
    """Return the parts that a hit on all `hashes` needs, and that nobody has or is writing."""
    firsts = [unfold_range(len(hashes), window)[0] for window in cache.namespace.windows]
    needs: _Needs = []
    for number, (hash, theirs) in enumerate(zip(hashes, found, strict=False)):
        own = cache.chunks.get(hash)
        parts = cache.parts_of([group for group, first in enumerate(firsts) if number >= first])
        needs.append((hash, theirs, [p for p in parts if not own or own.slots[p] is None]))
    return needs
