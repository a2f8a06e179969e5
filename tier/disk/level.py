"""`DiskLevel`: the disk as the service sees it. Its calls return at once, as threads do the I/O."""

import logging
import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ..announcer import Announcer
from ..catalog import Chunk, NamespaceCache
from ..layout import Namespace
from ..protocol import DiskStatus, Slot
from ..rates import ReadRate
from ..source import Cancel, Level, Wanted
from ..threads import Results, Threads
from .folder import Folder
from .format import BadFile, padded
from .index import DiskChunk, File, Index
from .keeper import Keeper

log = logging.getLogger(__name__)

READERS = 4
PROBE_BYTES = 4 << 20  # for each reader
PROBE_INTERVAL_S = 2.0
SLOW_PROBE_INTERVAL_S = 30.0  # for a disk that is too slow to be announced


@dataclass
class _Stretch:
    """Parts that follow one another in a file."""

    file: File
    start: int
    end: int
    slots: list[Slot] = field(default_factory=list)
    checksums: list[bytes] = field(default_factory=list)


class DiskLevel(Level):
    def __init__(
        self, folder: Folder, size: int, writes_per_day: int, pool: memoryview, announcer: Announcer
    ) -> None:
        self._folder, self._size, self._pool = folder, size, pool
        self._index, self._results, self._rate = Index(announcer), Results(), ReadRate()
        self._keeper = Keeper(folder, self._index, pool, self._results, size, writes_per_day)
        self._readers = Threads("kvfold-disk-reader", READERS, self._results)
        self._scratch = memoryview(mmap.mmap(-1, PROBE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        self._is_probe_due = True
        self.descriptor = self._results.descriptor
        sizes = f"{self._keeper.used / 2**20:,.0f} of {size / 2**20:,.0f} MiB"
        log.info("a disk level in %s, with %s used", folder.path, sizes)

    def cache_of(self, namespace: Namespace) -> NamespaceCache:
        return self._index.cache_of(namespace)

    def find(self, namespace: Namespace, hashes: list[bytes]) -> list[Chunk | None]:
        return self._index.use(namespace, hashes)

    def can_read(self, size: int, within_s: float, now: float) -> bool:
        is_in_time = self._rate.seconds_for(size, now) < within_s
        self._is_probe_due |= not is_in_time  # or a disk that was slow once would never be read
        return is_in_time

    def falls_short_of(self, bytes_per_s: float, now: float) -> bool:
        is_slow = self._rate.falls_short_of(bytes_per_s, now)
        self._is_probe_due |= is_slow and now >= self._rate.changed_at + SLOW_PROBE_INTERVAL_S
        return is_slow

    def read(self, parts: Sequence[Wanted], done: Callable[[bool], None], now: float) -> Cancel:
        stretches = _stretches(parts)
        size = sum([each.end - each.start for each in stretches])

        def finish(future: Future[dict[File, Exception]], now: float) -> None:
            errors = {} if future.cancelled() else future.result()
            is_good = not (future.cancelled() or errors)
            self._rate.end(size, is_good, now)
            self._keeper.counters.read_bytes += size * is_good
            for file, error in errors.items():
                self._keeper.reject(file, error, now)
            done(is_good)

        self._rate.begin(size, now)
        return self._readers.submit(partial(self._read, stretches), finish).cancel

    def on_stored(self, chunks: list[Chunk], now: float) -> None:
        self._keeper.queue.add(chunks, now)

    def on_evicted(self, chunk: Chunk) -> None:
        self._keeper.on_evicted(chunk)

    def reset(self, namespace: Namespace) -> None:
        self._keeper.reset(namespace.digest)

    def is_resetting(self, namespace: Namespace) -> bool:
        return self._keeper.is_resetting(namespace.digest)

    def advance(self, now: float) -> None:
        self._results.deliver(now)
        self._keeper.advance(now, may_write=not self._rate.reads)  # a request waits for a read
        is_quiet = not self._rate.reads and now >= self._rate.changed_at + PROBE_INTERVAL_S
        if self._is_probe_due and is_quiet and self._index.files:
            self._probe(now)

    def status(self) -> DiskStatus:
        keeper = self._keeper
        return DiskStatus(
            size_bytes=self._size,
            used_bytes=keeper.used,
            files=len(self._index.files),
            chunks=self._index.chunks,
            unread_files=len(keeper.unread),
            read_bytes_per_second=round(self._rate.bytes_per_s),
            read_queue_bytes=self._rate.queued_bytes,
            write_queue_chunks=keeper.backlog,
            write_budget_bytes=max(0, round(keeper.budget.left)),
            counters=msgspec.structs.replace(keeper.counters, dropped_chunks=keeper.queue.dropped),
        )

    def _read(self, stretches: list[_Stretch]) -> dict[File, Exception]:
        """Fill the slots, and return what is wrong with any of the files."""
        errors: dict[File, Exception] = {}
        for each in stretches:
            try:
                found = self._folder.read(each.file.name, each.start, self._pool, each.slots)
                if found != each.checksums:
                    raise BadFile("a part's checksum is wrong")
            except (OSError, BadFile) as error:
                errors[each.file] = error.with_traceback(None)
        return errors

    def _probe(self, now: float) -> None:
        """Measure the rate afresh, by reads that no request waits for."""

        def finish(file: File, size: int, future: Future[list[bytes]], now: float) -> None:
            self._rate.end(size, not future.exception(), now)
            if error := future.exception():
                self._keeper.reject(file, error, now)
                self._is_probe_due = True

        self._is_probe_due = False
        self._rate.measure_afresh()
        for file in self._index.newest(READERS):
            size = min(file.size, PROBE_BYTES)
            self._rate.begin(size, now)
            work = partial(self._folder.read, file.name, 0, self._scratch, [((0, size),)])
            self._readers.submit(work, partial(finish, file, size))


def _stretches(parts: Sequence[Wanted]) -> list[_Stretch]:
    found: list[_Stretch] = []
    for chunk, part, slot in parts:
        assert isinstance(chunk, DiskChunk)
        place = chunk.places[part]
        assert place
        if not found or (found[-1].file, found[-1].end) != (place.file, place.offset):
            found.append(_Stretch(place.file, place.offset, place.offset))
        found[-1].end += padded(chunk.cache.sizes[part])
        found[-1].slots.append(slot)
        found[-1].checksums.append(place.checksum)
    return found
