"""`Pulls`: the other tiers as the service sees them. Its calls return at once."""

import contextlib
import logging
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
import zmq

from .. import protocol as p
from ..catalog import Catalog, Chunk, NamespaceCache
from ..layout import Namespace
from ..publisher import bind
from ..rates import ReadRate
from ..source import Asked, CacheNamed, Cancel, Peers, Source, Wanted
from ..threads import Results, Threads
from .link import PROBE_SIZES, Link, Local
from .peer import Peer, Shared
from .service import PeerService
from .settings import Host, PullSettings
from .transfer_engine import TransferEngine

log = logging.getLogger(__name__)

LOOKUP_THREADS, READ_THREADS, CHECKSUM_THREADS = 4, 8, 2
MAX_PEERS = 128  # at a time, with up to three connections each
MAX_PROBES = 2  # at a time, so that sources that never answer leave threads for lookups
IDLE_S = 600.0  # then a peer's connections and rate are dropped
REPLY_QUEUE = 16
# The shares of the time to compute for which a request waits for a peer's answer.
MEASURED_SHARE, UNMEASURED_SHARE = 0.25, 0.02


@dataclass
class _Answer(Source):
    """A peer as a source, for the prompt that it was asked about."""

    peer: Peer
    cache: NamespaceCache
    chunks: list[Chunk | None]
    is_in_time: Callable[[Peer, int, float, float], bool]

    def find(self, namespace: Namespace, hashes: list[bytes]) -> list[Chunk | None]:
        return self.chunks

    def can_read(self, size: int, within_s: float, now: float) -> bool:
        return self.is_in_time(self.peer, size, within_s, now)

    def read(self, parts: Sequence[Wanted], done: Callable[[bool], None], now: float) -> Cancel:
        return self.peer.read(self.cache, parts, done, now)


class Pulls(Peers):
    def __init__(
        self,
        settings: PullSettings,
        pool: memoryview,
        catalog: Catalog,
        cache_named: CacheNamed,
        lease_s: float,
    ) -> None:
        with contextlib.ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            self._socket = stack.enter_context(context.socket(zmq.ROUTER))
            self._socket.linger, self._socket.hwm = 0, REPLY_QUEUE
            self._socket.maxmsgsize = p.MAX_MESSAGE_BYTES
            stack.enter_context(settings.key.required(self._socket))
            bind(self._socket, settings.endpoint_of(settings.host))
            engine = TransferEngine(settings.host)
            self._scratch = memoryview(mmap.mmap(-1, max(PROBE_SIZES), mmap.MAP_PRIVATE))
            self._scratch[:: mmap.PAGESIZE] = bytes(len(self._scratch) // mmap.PAGESIZE)
            registered = engine.register(pool), engine.register(self._scratch)
            self._stack = stack.pop_all()
        self._local, self._results = Local(settings, engine, pool, *registered), Results()
        self.to_poll = self._socket, self._results.descriptor
        threads = partial(Threads, results=self._results)
        self._shared = Shared(
            threads("kvfold-pull-lookup", LOOKUP_THREADS),
            threads("kvfold-pull-read", READ_THREADS),
            ReadRate(),
            p.PullCounters(),
        )
        where = p.Leased(engine.port, self._local.pool_address, len(pool), [])
        checksums = threads("kvfold-pull-checksum", CHECKSUM_THREADS)
        self._service = PeerService(
            pool, where, catalog, cache_named, lease_s, checksums, self._send
        )
        self._peers: dict[Host, Peer] = {}  # the least recently used first
        self._busy: set[Peer] = set()
        log.info("answering peers on %s", settings.endpoint_of(settings.host))
        log.warning("whoever reaches Mooncake's ports can read and write the pool, with no key")

    def ask(
        self,
        cache: NamespaceCache,
        lookup: p.Fetch,
        size: int,
        within_s: float,
        answer: Callable[[Source, float], None],
        now: float,
    ) -> Asked | None:
        if (peer := self._peer_at(lookup.pull_from or "", now)) is None:
            return None
        if self._can_read(peer, size, within_s, now):
            seconds = MEASURED_SHARE * within_s
        elif peer.probing_since is not None and not peer.is_measured:
            seconds = peer.probing_since + UNMEASURED_SHARE * within_s - now
        else:
            return None

        def on_found(chunks: list[Chunk | None], now: float) -> None:
            self._busy.add(peer)
            answer(_Answer(peer, cache, chunks, self._can_read), now)

        cancel = seconds > 0 and peer.look_up(cache, lookup.hashes, on_found, now)
        return Asked(seconds, cancel) if cancel else None

    def clear(self, cache: NamespaceCache) -> None:
        self._service.clear(cache)

    def advance(self, now: float) -> None:
        self._results.deliver(now)
        self._service.on_time(now)
        if self._socket.poll(0):
            peer, frame, *_ = self._socket.recv_multipart()
            self._service.answer(peer, frame, now)
        for each in list(self._busy):
            each.advance(now)
            if each.is_idle:
                self._busy.remove(each)
        if (oldest := next(iter(self._peers), None)) and now > self._peers[oldest].used_at + IDLE_S:
            self._drop(oldest)

    def status(self) -> p.PullStatus:
        settings, shared = self._local.settings, self._shared
        return p.PullStatus(
            host=str(settings.host),
            port=settings.port,
            read_bytes_per_second=round(shared.rate.bytes_per_s),
            read_queue_bytes=shared.rate.queued_bytes,
            peers=len(self._peers),
            counters=msgspec.structs.replace(
                shared.counters, served_bytes=self._service.served_bytes
            ),
        )

    def close(self) -> None:
        self._stack.close()

    def _peer_at(self, address: str, now: float) -> Peer | None:
        if (host := self._local.settings.peer_at(address)) is None:
            self._shared.counters.refused_sources += 1
            if self._shared.counters.refused_sources.bit_count() == 1:
                log.warning("a request names the source %.100r, which is not a peer", address)
            return None
        is_full = host not in self._peers and len(self._peers) >= MAX_PEERS
        if is_full and not any(map(self._drop, sorted(self._peers, key=self._is_measured))):
            return None
        peer = self._peers.pop(host, None) or Peer(str(host), Link(self._local, host), self._shared)
        self._peers[host], peer.used_at = peer, now
        return peer

    def _is_measured(self, host: Host) -> bool:
        return self._peers[host].is_measured

    def _drop(self, host: Host) -> bool:
        if is_idle := self._peers[host].is_idle:
            self._peers.pop(host).close()
        return is_idle

    def _can_read(self, peer: Peer, size: int, within_s: float, now: float) -> bool:
        """Count other peers' queues too, since all their bytes come over this node's link."""
        others = (each.rate for each in self._busy if each is not peer)
        size += sum([rate.queued_bytes for rate in others if not rate.falls_short_of(0, now)])
        if peer.is_measured and peer.rate.seconds_for(size, now) < within_s:
            return True
        if sum([each.probing_since is not None for each in self._peers.values()]) < MAX_PROBES:
            peer.probe(now)  # or a link that was slow once would never be used
        return False

    def _send(self, peer: bytes, reply: p.Reply) -> None:
        self._socket.send_multipart([peer, p.encode(reply)], copy=False)
