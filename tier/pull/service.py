"""Answers other tiers: it leases them parts of the pool to read. No sockets and no clock.

Its messages are all that a peer can send, and none of them stores or clears anything.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from .. import protocol as p
from ..catalog import Catalog, NamespaceCache
from ..leases import Lease
from ..source import CacheNamed
from ..threads import Threads
from .slots import checksum

MAX_LEASES = 256
MAX_POOL_SHARE = 0.5  # that peers may pin before the next is refused

Send = Callable[[bytes, p.Reply], None]  # to a ZMQ peer


@dataclass
class _Read:
    cache: NamespaceCache
    lease: Lease
    size: int
    checksum: bytes | None = None
    is_committed: bool = False  # and waits for the checksum


class PeerService:
    def __init__(
        self,
        pool: memoryview,
        where: p.Leased,
        catalog: Catalog,
        cache_named: CacheNamed,
        lease_s: float,
        threads: Threads,
        send: Send,
    ) -> None:
        """`where` is the answer to a retrieve of nothing."""
        self.served_bytes = 0
        self._pool, self._where, self._catalog = pool, where, catalog
        self._cache_named, self._lease_s = cache_named, lease_s
        self._threads, self._send = threads, send
        self._reads: dict[bytes, _Read] = {}  # by ZMQ peer, oldest first
        self._checksums_due = 0  # with those of leases that have ended

    def answer(self, peer: bytes, frame: bytes, now: float) -> None:
        try:
            request = p.decode_peer_request(frame)
        except p.TierError as error:
            self._send(peer, p.Refused(str(error)))
            return
        if isinstance(request, p.Commit):
            self._commit(peer)
            return
        self._end(peer)
        cache = self._cache_named(request.namespace)
        if isinstance(request, p.PeerLookup):
            run = list(takewhile(bool, map(cache.chunks.get, request.hashes))) if cache else []
            chunks = [(bytes(chunk.ready), chunk.content) for chunk in run if chunk]
            self._send(peer, p.PeerFound(chunks))
        elif not request.parts:
            self._send(peer, self._where)
        else:
            leased = cache and self._has_room() and self._lease(peer, cache, request, now)
            self._send(peer, leased or p.Done(False))

    def on_time(self, now: float) -> None:
        while self._reads and now >= self._reads[peer := next(iter(self._reads))].lease.deadline:
            self._end(peer)

    def clear(self, cache: NamespaceCache) -> None:
        for peer in [peer for peer, read in self._reads.items() if read.cache is cache]:
            self._end(peer)

    def _has_room(self) -> bool:
        pinned = sum([read.size for read in self._reads.values()])
        is_few = max(len(self._reads), self._checksums_due) < MAX_LEASES
        return is_few and pinned <= MAX_POOL_SHARE * len(self._pool)

    def _lease(
        self, peer: bytes, cache: NamespaceCache, request: p.PeerRetrieve, now: float
    ) -> p.Leased | None:
        lease, slots = Lease(self._catalog, now + self._lease_s, writes=False), list[p.Slot]()
        for hash, part in request.parts:
            chunk = cache.chunks.get(hash)
            if chunk is None or part >= cache.parts or not chunk.ready[part]:
                lease.abandon()
                return None
            lease.pin(chunk)
            slots.append(chunk.slots[part] or ())
        size = sum([cache.sizes[part] for _, part in request.parts])
        if size > len(self._pool):  # it names parts twice
            lease.abandon()
            return None
        read = self._reads[peer] = _Read(cache, lease, size)
        self._checksums_due += 1
        self._threads.submit(
            partial(checksum, self._pool, slots), partial(self._on_checksum, peer, read)
        )
        return p.Leased(self._where.port, self._where.pool, self._where.pool_bytes, slots)

    def _on_checksum(self, peer: bytes, read: _Read, future: Future[bytes], now: float) -> None:
        self._checksums_due -= 1
        read.checksum = future.result()
        if read.is_committed and self._reads.get(peer) is read:
            self._commit(peer)

    def _commit(self, peer: bytes) -> None:
        """Send the checksum, if the bytes were pinned all along."""
        if (read := self._reads.get(peer)) is None:
            self._send(peer, p.Done(False))
        elif read.checksum is None:
            if read.is_committed:  # so that each of the two gets an answer
                self._send(peer, p.Done(False))
            read.is_committed = True
        else:
            self._reads.pop(peer).lease.commit()
            self.served_bytes += read.size
            self._send(peer, p.Checksum(read.checksum))

    def _end(self, peer: bytes) -> None:
        if read := self._reads.pop(peer, None):
            read.lease.abandon()
            if read.is_committed:
                self._send(peer, p.Done(False))
