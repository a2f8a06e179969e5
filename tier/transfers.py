"""Serves lookups, stores and retrieves from the pool. No I/O and no clock."""

from itertools import accumulate, compress
from typing import cast

from . import protocol as p
from .allocator import rounded
from .announcer import Announcer
from .catalog import TOKEN_BYTES, Catalog, Chunk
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
        run = session.leading(hashes)
        found = session.cache.fold(run)
        if run:
            self._catalog.touch(run[-1])
        return found

    def prepare_store(self, session: Session, request: p.PrepareStore, now: float) -> p.Prepared:
        """Return slots for the parts that nobody has or is writing, for as many chunks as fit."""
        _check_keys(session, request.keys)
        _check_contents(session, request)
        lease = session.lease = Lease(self._catalog, now + self._lease_s, writes=True)
        chunks = self._pin_or_add(session, request, lease)
        parts, sizes = session.parts, session.cache.sizes
        offered = [
            (chunk, parts[group])
            for chunk, key in zip(chunks, request.keys, strict=False)
            for group in key.groups
        ]
        is_missing = [chunk.slots[part] is None for chunk, part in offered]
        missing = list(compress(offered, is_missing))
        taken = iter(lease.reserve_all(missing, [sizes[part] for _, part in missing]))
        slots = [next(taken) if each else None for each in is_missing]
        left_out = sum([len(key.groups) for key in request.keys[len(chunks) :]])
        self._counters.short_stores += left_out > 0
        return p.Prepared(slots + [None] * left_out)

    def prepare_retrieve(self, session: Session, keys: list[p.Key], now: float) -> p.Reply:
        """Return the slots of all the parts, or a miss if any one is not ready."""
        _check_keys(session, keys)
        found, parts = list(session.resolve([key.hash for key in keys])), session.parts
        slots = [
            chunk.slots[parts[group]] if chunk and chunk.ready[parts[group]] else None
            for chunk, key in zip(found, keys, strict=True)
            for group in key.groups
        ]
        if None in slots or not all(found):
            self._counters.missed_retrieves += 1
            return p.Done(False)
        lease = session.lease = Lease(self._catalog, now + self._lease_s, writes=False)
        lease.pin_all(cast("list[Chunk]", found))
        lease.slots += cast("list[p.Slot]", slots)
        return p.Prepared(slots)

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

    def _pin_or_add(self, session: Session, request: p.PrepareStore, lease: Lease) -> list[Chunk]:
        """Return the leading chunks, pinned, whose missing parts there now is free space for."""
        catalog, cache, keys = self._catalog, session.cache, request.keys
        parent = next(session.resolve([request.parent])) if request.parent else None
        if request.parent and not parent:
            return []
        known = list(session.resolve([key.hash for key in keys]))
        lease.pin_all(list(filter(None, [parent, *known])))  # making room must not evict them
        totals = list(accumulate(_missing_bytes(session, known, keys), initial=0))
        while not catalog.ensure_free(totals[len(known)]):
            if known.pop():  # another rank may have filled the pool with its parts of the last ones
                lease.unpin_last()
        chunks, added = [], []
        for chunk, key, content in zip(known, keys, request.contents, strict=False):
            if chunk is None:
                if (chunk := catalog.add(cache, key.hash, parent, content)) is None:
                    break
                added.append(chunk)  # until it is first used, nothing can evict it
            chunks.append(parent := chunk)
        lease.pin_all(added)
        return chunks


def _missing_bytes(session: Session, chunks: list[Chunk | None], keys: list[p.Key]) -> list[int]:
    """Return the space that each key needs for its parts that nobody has or is writing."""
    sizes, parts = list(map(rounded, session.sizes)), session.parts
    whole = {each: sum([sizes[g] for g in each]) for each in {key.groups for key in keys}}
    return [
        sum([sizes[g] for g in key.groups if chunk.slots[parts[g]] is None])
        if chunk
        else whole[key.groups]
        for chunk, key in zip(chunks, keys, strict=True)
    ]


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
    if len({key.hash for key in request.keys}) < len(request.keys):
        raise TierError("a store names the same chunk twice")
    size = session.cache.token_bytes
    if {len(content.tokens) for content in request.contents} - {size}:
        tokens = size // TOKEN_BYTES
        raise TierError(f"each chunk needs {tokens} tokens, of {TOKEN_BYTES} bytes each")
