"""Brings a prefix into the pool from a source, if that is sooner than computing. No I/O, no clock.

A fetch is a store whose writer is the source: each of its reads holds a lease. The leases run out
when computing would have ended, and the engine then takes whatever hit the pool has. The sources
are the disk, and a peer, which must first be asked what it has.
"""

import math
import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..cext.fold import unfold_range
from ..decoder.tier_rates import FETCH_MARGIN
from .allocator import rounded
from .announcer import Announcer
from .catalog import Catalog, Chunk, NamespaceCache
from .leases import Lease
from .protocol import Fetch, FetchCounters, Wait
from .source import Cancel, Level, Peers, Source, Wanted

READ_BYTES = 4 << 20  # the least under one lease, but for a fetch's last
MAX_READS = 64  # for one fetch, since the server answers nobody while it starts them
MAX_POOL_SHARE = 0.75  # for one prefix

_Needs = list[tuple[bytes, Chunk | None, list[int]]]  # each hash, the source's chunk, and its parts


@dataclass(eq=False)
class _Step:
    """What fetches wait for: a read, or with no lease, a peer's word on what it has."""

    cache: NamespaceCache
    deadline: float
    counters: FetchCounters
    lease: Lease | None = None
    cancel: Cancel | None = None
    fetches: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Read:
    lease: Lease
    parts: list[Wanted] = field(default_factory=list)
    size: int = 0


class _Request(NamedTuple):
    number: int
    cache: NamespaceCache
    lookup: Fetch
    began: float


class Fetcher:
    def __init__(
        self,
        catalog: Catalog,
        announcer: Announcer,
        lease_s: float,
        disk: Level | None,
        peers: Peers | None,
    ) -> None:
        self.disk_counters, self.pull_counters = FetchCounters(), FetchCounters()
        self._catalog, self._announcer, self._lease_s = catalog, announcer, lease_s
        self._disk, self._peers = disk, peers
        self._steps: dict[_Step, None] = {}  # those that are awaited, oldest first
        self._awaited: Counter[int] = Counter()  # steps, by fetch
        self._last = 0
        self._deadline = math.inf  # the first of the steps'

    def start(self, cache: NamespaceCache, lookup: Fetch, hit: int, now: float) -> Wait | None:
        """Fetch what would add to the pool's `hit`, and return what to wait for, if anything.

        A peer is asked only for what lies beyond the disk's share.
        """
        self._last += 1
        request, size = _Request(self._last, cache, lookup, now), cache.namespace.block_size
        have = reach = max(hit * size, lookup.own_tokens)
        if self._disk:
            reach = self._read(self._disk, self.disk_counters, request, have, now)
        if self._peers and lookup.pull_from:
            reach = self._ask(self._peers, request, reach)
        if request.number not in self._awaited:
            return None
        return Wait(request.number, self._seconds(lookup, reach - have))

    def has_ended(self, number: int) -> bool:
        return number not in self._awaited

    def on_time(self, now: float) -> None:
        if now >= self._deadline:
            for step in self._give_up(lambda step: now >= step.deadline):
                step.counters.late_reads += step.lease is not None
                step.counters.declined_fetches += step.lease is None
            self._deadline = min((step.deadline for step in self._steps), default=math.inf)

    def clear(self, cache: NamespaceCache) -> None:
        self._give_up(lambda step: step.cache is cache)

    def _seconds(self, lookup: Fetch, tokens: int) -> float:
        """Return the time to compute the tokens, which is the longest to wait for them."""
        return min(tokens / lookup.tokens_per_s, self._lease_s)

    def _ask(self, peers: Peers, request: _Request, have: int) -> int:
        """Ask what the peer has, and read it later. Return the most tokens that may come of it."""
        _, cache, lookup, now = request
        size = cache.namespace.block_size
        most = min(len(lookup.hashes), self._most_chunks(cache))
        if not lookup.tokens_per_s or most * size <= have:
            return have

        def on_answer(source: Source, now: float) -> None:
            if step in self._steps:
                self._read(source, self.pull_counters, request, have, now)
                self._end(step)

        within_s = FETCH_MARGIN * self._seconds(lookup, most * size - have)
        length = _least_bytes(cache, lookup.hashes[:most])
        if not (asked := peers.ask(cache, lookup, length, within_s, on_answer, now)):
            self.pull_counters.declined_fetches += 1
            return have
        step = _Step(cache, now + asked.seconds, self.pull_counters, cancel=asked.cancel)
        self._await(step, request.number)
        return most * size

    def _read(
        self, source: Source, counters: FetchCounters, request: _Request, have: int, now: float
    ) -> int:
        """Start to read what adds to `have` tokens, if it is worth it. Return the tokens then."""
        number, cache, lookup, began = request
        found, size = source.find(cache.namespace, lookup.hashes), cache.namespace.block_size
        if not (lookup.tokens_per_s and any(found[have // size :])):
            return have
        hashes = lookup.hashes[: self._most_chunks(cache)]
        reach = cache.hit_in(_parts_in_either(cache, hashes, found))
        if reach * size <= have:
            return have
        deadline = began + self._seconds(lookup, reach * size - have)
        needs = _needs(cache, hashes[:reach], found)
        length = sum([cache.sizes[part] for _, _, parts in needs for part in parts])
        if not source.can_read(length, FETCH_MARGIN * (deadline - now), now):
            counters.declined_fetches += 1
            return have
        self._share(request, hashes[:reach])
        for read in self._reserve(cache, needs, max(READ_BYTES, length // MAX_READS), deadline):
            step = _Step(cache, deadline, counters, read.lease)
            done = partial(self._finish, step, read.lease, now)
            step.cancel = source.read(read.parts, done, now)
            self._await(step, number)
        counters.fetches += length > 0
        return reach * size

    def _share(self, request: _Request, hashes: list[bytes]) -> None:
        """Wait for the reads that already bring any of those chunks."""
        chunks = set(map(request.cache.chunks.get, hashes))
        for step in self._steps:
            if step.lease and not chunks.isdisjoint(step.lease.chunks):
                self._await(step, request.number)

    def _await(self, step: _Step, number: int) -> None:
        self._steps[step] = None
        step.fetches.append(number)
        self._awaited[number] += 1
        self._deadline = min(self._deadline, step.deadline)

    def _end(self, step: _Step) -> None:
        self._steps.pop(step, None)
        step.cancel = None  # which refers to the step, and would keep its chunks in a cycle
        while step.fetches:
            self._awaited[number := step.fetches.pop()] -= 1
            if not self._awaited[number]:
                del self._awaited[number]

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
                    reads.append(_Read(Lease(catalog, deadline, writes=True)))
                read = reads[-1]
                read.lease.pin(own)
                for part in parts:
                    slot = read.lease.reserve(own, part, cache.sizes[part])
                    read.parts.append(Wanted(theirs, part, slot))
                    read.size += cache.sizes[part]
            parent = own
        present.commit()
        return reads

    def _finish(self, step: _Step, lease: Lease, now: float, is_good: bool) -> None:
        self._end(step)
        if not is_good or lease.has_expired:
            lease.abandon()
            return
        lease.commit()
        self._announcer.stored(lease.chunks)
        if self._disk and step.counters is self.pull_counters:
            self._disk.on_stored(lease.chunks, now)

    def _give_up(self, is_meant: Callable[[_Step], bool]) -> list[_Step]:
        """End those steps' leases. Their slots come back only when the source is done with them."""
        steps = list(filter(is_meant, self._steps))
        for step in reversed(steps):
            if step.lease:
                step.lease.expire()
            if step.cancel:
                step.cancel()
            self._end(step)
        return steps


def _least_bytes(cache: NamespaceCache, hashes: list[bytes]) -> int:
    """Return the bytes of a hit on all `hashes` that are in chunks which the pool lacks."""
    lacking = len(hashes) - bisect_left(hashes, True, key=lambda hash: hash not in cache.chunks)
    windows = enumerate(cache.namespace.windows)
    return sum(
        min(window or lacking, lacking) * cache.sizes[part]
        for group, window in windows
        for part in cache.parts_of([group])
    )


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
