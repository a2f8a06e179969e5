"""Answers the tier's clients. It is a state machine with no I/O and no clock of its own."""

import logging
from collections.abc import Callable

import msgspec

from ..config.addresses import Endpoints
from . import protocol as p
from .allocator import rounded
from .announcer import Announcer
from .catalog import Catalog, Chunk, NamespaceCache
from .disk_watch import DiskWatch
from .fetcher import Fetcher
from .layout import Layout, Namespace
from .leases import Lease
from .protocol import TierError
from .session import Session
from .source import Level, OpenPeers
from .transfers import Transfers

log = logging.getLogger(__name__)

CLIENT_TIMEOUT_S = 10.0  # then a client that has not mapped the pool is taken for gone
MAX_CLIENTS = 4096


class Service:
    def __init__(
        self,
        pool: memoryview,
        announcer: Announcer,
        lease_s: float,
        events_for: Callable[[p.EventsHost | None], Endpoints | None] | None = None,
        disk: Level | None = None,
        open_peers: OpenPeers | None = None,
    ) -> None:
        """With `events_for`, a namespace is announced only for clients that it gives sockets."""
        self._events_for = events_for
        self.mapping_ids: set[bytes] = set()  # of those who have the pool mapped
        self._pool, self._announcer, self._lease_s = pool, announcer, lease_s
        self._catalog = Catalog(len(pool), self._on_removal if disk else announcer.removed)
        self._disk = disk
        self.peers = open_peers(pool, self._catalog, self._named, lease_s) if open_peers else None
        self._fetcher = Fetcher(self._catalog, announcer, lease_s, disk, self.peers)
        self._watch = DiskWatch(disk, announcer) if disk else None
        self._caches: dict[str, NamespaceCache] = {}
        self._sessions: dict[bytes, Session] = {}  # by ZMQ peer
        self._counters = p.Counters()
        self._transfers = Transfers(pool, self._catalog, announcer, self._counters, lease_s, disk)

    def answer(self, peer: bytes, frames: list[memoryview], now: float) -> list[bytes]:
        try:
            request = p.decode_request(frames[0])
            if len(frames) > 1 + isinstance(request, p.Commit):
                raise TierError(f"{type(request).__name__} came with {len(frames)} frames")
            reply = self._serve(peer, request, frames[1] if frames[1:] else None, now)
        except TierError as error:
            self._counters.refused_messages += 1
            return [p.encode(p.Refused(str(error)))]
        is_retrieve = isinstance(request, p.PrepareRetrieve)
        if (
            is_retrieve
            and isinstance(reply, p.Prepared)
            and self._sessions[peer].mapping_id is None
        ):
            spans = (span for slot in reply.slots for span in slot or ())
            return [p.encode(reply), b"".join([self._pool[at : at + n] for at, n in spans])]
        return [p.encode(reply)]

    def on_unmapped(self, mapping_id: bytes) -> None:
        """Drop the sessions of a client that has died, or has unmapped the pool."""
        self.mapping_ids.discard(mapping_id)
        for peer in [
            peer for peer, each in self._sessions.items() if each.mapping_id == mapping_id
        ]:
            self._drop(peer)

    def advance(self, now: float) -> None:
        """Let fetches go on. Call it before answering, so that no late one blocks a store."""
        if self._disk:
            self._disk.advance(now)
        if self.peers:
            self.peers.advance(now)
        self._fetcher.on_time(now)

    def on_time(self, now: float) -> None:
        for peer, session in list(self._sessions.items()):
            lease = session.lease
            if lease and not lease.has_expired and now >= lease.deadline:
                log.warning("%s: its lease ran out after %g s", _label(session), self._lease_s)
                self._counters.expired_leases += 1
                lease.expire()
            if session.mapping_id is None and now >= session.last_seen + CLIENT_TIMEOUT_S:
                self._drop(peer)
        used = {session.cache for session in self._sessions.values()}
        for digest, cache in list(self._caches.items()):
            if not (cache.chunks or cache in used):
                self._fetcher.clear(cache)  # or a peer could fill it, out of any reset's reach
                del self._caches[digest]
        if self._watch:
            self._watch.on_time(used, now)

    def announces(self, cache: NamespaceCache | None = None) -> bool:
        """Return whether events are due for a client of that namespace, or of any."""
        sessions = (each for each in self._sessions.values() if cache in (None, each.cache))
        return any(each.status.events or not self._events_for for each in sessions)

    def status(self) -> p.Status:
        allocator, sessions = self._catalog.allocator, self._sessions.values()
        for session in sessions:
            session.status.load_tokens_per_second = round(session.load_rate.tokens_per_s)
        namespaces = [
            p.NamespaceStatus(
                digest,
                cache.namespace.model,
                cache.namespace.block_size,
                len(cache.chunks),
                [session.status for session in sessions if session.cache is cache],
                len(cache.chunks) * cache.namespace.block_size,
                allocator.size
                // max(1, _chunk_bytes(cache.namespace))
                * cache.namespace.block_size,
                round(sum(map(cache.namespace.bytes_per_token, _ranks(cache.namespace)))),
            )
            for digest, cache in self._caches.items()
        ]
        leases = sum(bool(each.lease and not each.lease.has_expired) for each in sessions)
        counters = msgspec.structs.replace(self._counters, evicted_chunks=self._catalog.evictions)
        pool = allocator.size, allocator.size - allocator.free_bytes, leases, namespaces, counters
        if pull := self.peers.status() if self.peers else None:
            pull.fetches = msgspec.structs.replace(self._fetcher.pull_counters)
        if not self._disk:
            return p.Status(*pool, pull)
        fetches = msgspec.structs.replace(self._fetcher.disk_counters)
        return p.StatusWithDisk(*pool, pull, self._disk.status(), fetches)

    def _named(self, namespace: str) -> NamespaceCache | None:
        return self._caches.get(namespace)

    def _serve(
        self, peer: bytes, request: p.Request, data: memoryview | None, now: float
    ) -> p.Reply:
        if isinstance(request, p.GetStatus):
            return self.status()
        if isinstance(request, p.Register):
            return self._register(peer, request, now)
        if (session := self._sessions.get(peer)) is None:
            raise TierError("this client is not registered; the server may have restarted")
        since, session.last_seen = session.last_seen, now
        lease, session.lease = session.lease, None
        if isinstance(request, p.Commit):
            return self._commit(session, lease, data, since, now)
        if lease:
            lease.abandon()
        match request:
            case p.Lookup():
                found = self._transfers.look_up(session, request.hashes)
                return self._count(session, request.hashes, found)
            case p.Fetch():
                return self._fetch(session, request, now)
            case p.Poll():
                return p.Done(self._fetcher.has_ended(request.number))
            case p.PrepareStore():
                return self._transfers.prepare_store(session, request, now)
            case p.PrepareRetrieve():
                return self._transfers.prepare_retrieve(session, request.keys, now)
            case p.Clear():
                self._clear(session.cache)
        return p.Done(not (self._disk and self._disk.is_resetting(session.cache.namespace)))

    def _register(self, peer: bytes, request: p.Register, now: float) -> p.Registered:
        namespace = _namespace_of(request)
        size = self._catalog.allocator.size
        if (needed := _chunk_bytes(namespace)) > size:
            raise TierError(f"one chunk takes {needed} bytes, and --size is only {size}")
        if request.mapping_id is not None and request.mapping_id not in self.mapping_ids:
            raise TierError("the pool that this client has mapped is not this server's")
        if peer in self._sessions:
            raise TierError("this connection is registered already")
        if len(self._sessions) >= MAX_CLIENTS:
            raise TierError(f"the limit of {MAX_CLIENTS} clients is reached")
        transport: p.Transport = "shm" if request.mapping_id else "inline"
        status = p.ClientStatus(
            request.instance, request.rank, "none" if request.rank is None else transport
        )
        cache = self._caches.setdefault(namespace.digest, NamespaceCache(namespace))
        status.events = self._events_for(request.events_host) if self._events_for else None
        was_announced = self.announces(cache)
        session = Session(status, cache, request.mapping_id, now)
        for other in self._sessions.values():
            if other.status.instance == request.instance and other.cache is cache:
                session.load_rate = other.load_rate
        self._sessions[peer] = session
        if self.announces(cache) and not was_announced:
            self._open(cache)
            self._announcer.stored(list(cache.chunks.values()))  # any that came unannounced
        joined = "%s: registered for %r in namespace %s; transport: %s"
        log.info(joined, _label(session), namespace.model, namespace.digest, status.transport)
        return p.Registered(namespace.digest, status.transport)

    def _open(self, cache: NamespaceCache) -> None:
        self._announcer.open(cache)
        if self._disk:
            self._announcer.open(self._disk.cache_of(cache.namespace))

    def _on_removal(self, chunk: Chunk) -> None:
        assert self._disk
        self._announcer.removed(chunk)
        self._disk.on_evicted(chunk)

    def _drop(self, peer: bytes) -> None:
        session = self._sessions.pop(peer)
        log.info("%s: gone", _label(session))
        if session.lease:
            session.lease.abandon()
        if not self.announces(session.cache):
            self._announcer.close(session.cache.namespace)

    def _commit(
        self,
        session: Session,
        lease: Lease | None,
        data: memoryview | None,
        since: float,
        now: float,
    ) -> p.Done:
        """A retrieve has lasted `since` the client's last request, which prepared it."""
        before = self._counters.retrieved_bytes
        done = self._transfers.commit(session, lease, data, now)
        if size := self._counters.retrieved_bytes - before:
            each = session.cache.namespace.bytes_per_token(session.status.rank or 0)
            session.load_rate.add(size / each, now - since, now)
        return done

    def _fetch(self, session: Session, request: p.Fetch, now: float) -> p.Found | p.Wait:
        found = self._transfers.look_up(session, request.hashes)
        if session.load_rate.is_slower_than(request.tokens_per_s, now):
            hit_tokens = found.hit * session.cache.namespace.block_size
            self._counters.declined_loads += hit_tokens > request.own_tokens
            return self._count(session, request.hashes, p.Found(0, found.known))
        request.tokens_per_s = session.load_rate.rate_to_beat(request.tokens_per_s)
        if self._watch:
            self._watch.note(session.cache, request)
        wait = self._fetcher.start(session.cache, request, found.hit, now)
        return wait or self._count(session, request.hashes, found)

    def _count(self, session: Session, hashes: list[bytes], found: p.Found) -> p.Found:
        tokens = session.cache.namespace.block_size
        self._counters.lookups += 1
        self._counters.lookup_tokens += len(hashes) * tokens
        self._counters.hit_tokens += found.hit * tokens
        return found

    def _clear(self, cache: NamespaceCache) -> None:
        for session in self._sessions.values():
            if session.cache is cache and session.lease:
                session.lease.expire()
        self._fetcher.clear(cache)
        if self.peers:
            self.peers.clear(cache)
        for chunk in reversed(list(cache.chunks.values())):
            self._catalog.remove(chunk)
        if self._disk:  # it may have too many chunks to announce each removal
            self._disk.reset(cache.namespace)
            self._announcer.close(cache.namespace)
            if self.announces(cache):
                self._open(cache)


def _label(session: Session) -> str:
    status = session.status
    return f"client {status.instance!r}" + ("" if status.rank is None else f" rank {status.rank}")


def _ranks(namespace: Namespace) -> range:
    """Those whose parts are stored."""
    return range(0, namespace.world_size, namespace.world_size // namespace.copies)


def _chunk_bytes(namespace: Namespace) -> int:
    return sum(rounded(part) for rank in _ranks(namespace) for part in namespace.part_bytes(rank))


def _namespace_of(request: p.Register) -> Namespace:
    if (request.rank or 0) >= request.world_size:
        raise TierError(f"rank {request.rank} is outside a world of {request.world_size}")
    try:
        layout = msgspec.msgpack.decode(request.layout, type=Layout)
        return Namespace(request.model, layout, request.block_size, request.world_size, request.mla)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise TierError(f"the layout is not understood: {str(error)[:200]}") from None
