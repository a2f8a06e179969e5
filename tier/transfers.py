"""Serves lookups, stores and retrieves from the pool. No I/O and no clock."""

from . import protocol as p
from .allocator import rounded
from .announcer import Announcer
from .catalog import TOKEN_BYTES, Catalog
from .leases import Lease
from .protocol import TierError
from .session import Session
from .source import Level


class Transfers:
    def __init__(
        self,
        pool: memoryview,
        catalog: Catalog,
        announcer: Announcer,
        counters: p.Counters,
        lease_s: float,
        disk: Level | None,
    ) -> None:
        self._pool, self._catalog, self._announcer = pool, catalog, announcer
        self._counters, self._lease_s, self._disk = counters, lease_s, disk

    def look_up(self, session: Session, hashes: list[bytes]) -> p.Found:
        """Return the hit. It pins nothing: an engine may ask many times, and then never load."""
        run = []
        for chunk in session.resolve(hashes):
            if chunk is None:
                break
            run.append(chunk)
        found = session.cache.fold(run)
        if run:
            self._catalog.touch(run[-1])
        return found

    def prepare_store(self, session: Session, request: p.PrepareStore, now: float) -> p.Prepared:
        """Return slots for the parts that nobody has or is writing, for as many chunks as fit."""
        _check_keys(session, request.keys)
        _check_contents(session, request)
        lease = session.lease = Lease(self._catalog, now + self._lease_s, writes=True)
        slots: list[p.Slot | None] = []
        parent = next(session.resolve([request.parent])) if request.parent else None
        if parent:
            lease.pin(parent)
        keys = request.keys if parent or not request.parent else []
        chunks = session.resolve(key.hash for key in keys)  # lazy, as later ones may get evicted
        for chunk, key, content in zip(chunks, keys, request.contents, strict=False):
            missing = [g for g in key.groups if not chunk or chunk.slots[session.parts[g]] is None]
            if chunk:
                lease.pin(chunk)
            if not self._catalog.ensure_free(sum([rounded(session.sizes[g]) for g in missing])):
                break
            if not chunk:
                if not (chunk := self._catalog.add(session.cache, key.hash, parent, content)):
                    break
                lease.pin(chunk)
            slots += [
                lease.reserve(chunk, session.parts[g], session.sizes[g]) if g in missing else None
                for g in key.groups
            ]
            parent = chunk
        left_out = sum([len(key.groups) for key in request.keys]) - len(slots)
        self._counters.short_stores += left_out > 0
        return p.Prepared(slots + [None] * left_out)

    def prepare_retrieve(self, session: Session, keys: list[p.Key], now: float) -> p.Reply:
        """Return the slots of all the parts, or a miss if any one is not ready."""
        _check_keys(session, keys)
        lease = Lease(self._catalog, now + self._lease_s, writes=False)
        for chunk, key in zip(session.resolve(key.hash for key in keys), keys, strict=True):
            parts = [session.parts[group] for group in key.groups]
            if chunk is None or not all(chunk.ready[part] for part in parts):
                lease.abandon()
                self._counters.missed_retrieves += 1
                return p.Done(False)
            lease.pin(chunk)
            lease.slots += [chunk.slots[part] or () for part in parts]
        session.lease = lease
        return p.Prepared(list(lease.slots))

    def commit(
        self, session: Session, lease: Lease | None, data: memoryview | None, now: float
    ) -> p.Done:
        if lease is None:
            raise TierError("there is nothing to commit: no prepare came just before")
        size = lease.size
        expected = size if lease.writes and session.mapping_id is None else 0
        if (received := len(data or b"")) != expected:
            lease.abandon()
            raise TierError(f"the commit has {received} bytes of KV, and should have {expected}")
        if lease.has_expired:
            lease.abandon()
            return p.Done(False)
        if data is not None and expected:
            for at, length in (span for slot in lease.slots for span in slot):
                self._pool[at : at + length], data = data[:length], data[length:]
        lease.commit()
        if lease.writes:
            self._counters.stored_bytes += size
            self._announcer.stored(lease.chunks)
            if self._disk:
                self._disk.on_stored(lease.chunks, now)
        else:
            self._counters.retrieved_bytes += size
        return p.Done()


def _check_keys(session: Session, keys: list[p.Key]) -> None:
    if session.status.rank is None:
        raise TierError("a client that registered without a rank can only look up")
    for groups in {key.groups for key in keys}:
        if max(groups, default=0) >= len(session.sizes) or len(set(groups)) < len(groups):
            raise TierError(f"a key has the groups {groups}, of a layout with {len(session.sizes)}")
    if session.mapping_id is None:
        size = sum([session.sizes[group] for key in keys for group in key.groups])
        if size > p.MAX_INLINE_BYTES:
            raise TierError(f"{size} bytes cannot go inline; the limit is {p.MAX_INLINE_BYTES}")


def _check_contents(session: Session, request: p.PrepareStore) -> None:
    if len(request.contents) != len(request.keys):
        raise TierError(f"{len(request.keys)} keys came with {len(request.contents)} contents")
    size = session.cache.token_bytes
    if any(len(content.tokens) != size for content in request.contents):
        tokens = size // TOKEN_BYTES
        raise TierError(f"each chunk needs {tokens} tokens, of {TOKEN_BYTES} bytes each")
