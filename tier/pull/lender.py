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

MAX_LOANS = 256
MAX_POOL_SHARE = 0.5  # that peers may pin before the next is refused

Send = Callable[[bytes, p.Reply], None]  # to a ZMQ peer


@dataclass
class _Loan:
    cache: NamespaceCache
    lease: Lease
    size: int
    checksum: bytes | None = None
    is_committed: bool = False  # and waits for the checksum


class Lender:
    def __init__(
        self,
        pool: memoryview,
        where: p.Lent,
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
        self._loans: dict[bytes, _Loan] = {}  # by ZMQ peer, oldest first
        self._summing = 0  # checksums, with those of loans that have ended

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
            lent = cache and self._has_room() and self._lend(peer, cache, request, now)
            self._send(peer, lent or p.Done(False))

    def on_time(self, now: float) -> None:
        while self._loans and now >= self._loans[peer := next(iter(self._loans))].lease.deadline:
            self._end(peer)

    def clear(self, cache: NamespaceCache) -> None:
        for peer in [peer for peer, loan in self._loans.items() if loan.cache is cache]:
            self._end(peer)

    def _has_room(self) -> bool:
        pinned = sum([loan.size for loan in self._loans.values()])
        is_few = max(len(self._loans), self._summing) < MAX_LOANS
        return is_few and pinned <= MAX_POOL_SHARE * len(self._pool)

    def _lend(
        self, peer: bytes, cache: NamespaceCache, request: p.PeerRetrieve, now: float
    ) -> p.Lent | None:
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
        loan = self._loans[peer] = _Loan(cache, lease, size)
        self._summing += 1
        self._threads.submit(
            partial(checksum, self._pool, slots), partial(self._on_checksum, peer, loan)
        )
        return p.Lent(self._where.port, self._where.pool, self._where.pool_bytes, slots)

    def _on_checksum(self, peer: bytes, loan: _Loan, future: Future[bytes], now: float) -> None:
        self._summing -= 1
        loan.checksum = future.result()
        if loan.is_committed and self._loans.get(peer) is loan:
            self._commit(peer)

    def _commit(self, peer: bytes) -> None:
        """Vouch for the bytes, if they were pinned all along."""
        if (loan := self._loans.get(peer)) is None:
            self._send(peer, p.Done(False))
        elif loan.checksum is None:
            loan.is_committed = True
        else:
            self._loans.pop(peer).lease.commit()
            self.served_bytes += loan.size
            self._send(peer, p.Checksum(loan.checksum))

    def _end(self, peer: bytes) -> None:
        if loan := self._loans.pop(peer, None):
            loan.lease.abandon()
            if loan.is_committed:
                self._send(peer, p.Done(False))
