"""Decides what the folder holds: it recovers, writes, evicts and resets files, within the size.

One thread makes these changes, one at a time. A file counts as used from before it is created until
after it is deleted, so the folder is never over its size.
"""

import errno
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from ..catalog import Chunk
from ..protocol import DiskCounters
from ..threads import Results, Threads
from . import format
from .budget import WriteBudget
from .folder import Folder, Name
from .format import BLOCK, BadFile, Header, Record, padded
from .index import File, Index
from .write_queue import Batch, WriteQueue

log = logging.getLogger(__name__)

FILE_BYTES = 16 << 20
MIN_FILES = 8  # a small disk gets smaller files, so that one eviction does not empty it
MAX_CHUNKS = 1 << 20  # each takes memory outside the pool
FILES_AT_ONCE = 32  # to recover or delete
PAUSE_S = 1.0  # after an error
LOG_INTERVAL_S = 60.0
_T = TypeVar("_T")


@dataclass
class _Write:
    file: File
    chunks: set[Chunk]
    is_stale: threading.Event = field(default_factory=threading.Event)  # one has left the pool
    is_reset: bool = False


class Keeper:
    def __init__(
        self,
        folder: Folder,
        index: Index,
        pool: memoryview,
        results: Results,
        size: int,
        writes_per_day: int,
    ) -> None:
        self.queue, self.counters = WriteQueue(index), DiskCounters()
        self.unread: deque[File] = deque()  # found at the start, oldest first
        self._folder, self._index, self._pool, self._size = folder, index, pool, size
        self._thread = Threads("kvfold-disk-writer", 1, results)
        self._reset_thread = Threads("kvfold-disk-resets", 1, results)  # waits for no write
        self._doomed: deque[File] = deque()  # to be deleted
        self._resets = [name for name, _ in folder.found if name.kind == "reset"]  # to be ended
        self._unsafe: set[Name] = set()  # resets that a crash would still undo
        self._write: _Write | None = None
        self._is_busy = False
        self._resume_at = self._log_at = 0.0

        voided = {name.digest: name.number for name in self._resets}
        for name, length in folder.found:
            if name.kind != "reset":
                is_live = name.kind == "kv" and name.number > voided.get(name.digest, -1)
                (self.unread if is_live else self._doomed).append(File(name, length))
        self.used = sum(map(_cost, (*self.unread, *self._doomed)))
        self._numbers = itertools.count(folder.found[-1][0].number + 1 if folder.found else 0)
        # It starts with only the free room, so that restarts do not add to it.
        self.budget = WriteBudget(writes_per_day, size, max(0, size - self.used))

    @property
    def backlog(self) -> int:
        return len(self.queue) + (len(self._write.chunks) if self._write else 0)

    def on_evicted(self, chunk: Chunk) -> None:
        self.queue.discard(chunk)
        if self._write and chunk in self._write.chunks:
            self._write.is_stale.set()

    def reject(self, file: File, error: BaseException, now: float) -> None:
        """Delete a file that cannot be read, or is not what was written."""
        if file in self._index.files:
            self._index.remove(file)
            self._reject(file, error, now)

    def reset(self, digest: str) -> None:
        self._doomed += self._index.forget(digest)
        self._doomed += [file for file in self.unread if file.name.digest == digest]
        self.unread = deque(file for file in self.unread if file.name.digest != digest)
        if self._write and self._write.file.name.digest == digest:
            self._write.is_reset = True
        name = Name(next(self._numbers), digest, "reset")
        self._unsafe.add(name)
        self._reset_thread.submit(
            partial(self._folder.begin_reset, name), partial(self._on_reset_begun, name)
        )

    def is_resetting(self, digest: str) -> bool:
        return any(name.digest == digest for name in self._unsafe)

    def advance(self, now: float, may_write: bool) -> None:
        """Start the most urgent change, unless one is under way."""
        self.budget.refill(now)
        self.queue.drop_late(now)
        if self._is_busy or now < self._resume_at:
            return
        if not (self._doomed or self._resets or self.unread):
            self._evict(self.used - self._size)  # if --disk-size was lowered
            if may_write and self.budget.left > 0 and not self._doomed:
                self._start_write(now)
        if self._is_busy:
            return
        if self._doomed:
            names = [file.name for file in itertools.islice(self._doomed, FILES_AT_ONCE)]
            self._start(partial(self._folder.delete, names), partial(self._on_deleted, len(names)))
        elif self._resets:
            names = list(self._resets)
            self._start(partial(self._folder.end_resets, names), partial(self._on_ended, names))
        elif self.unread:
            files = list(itertools.islice(self.unread, FILES_AT_ONCE))
            self._start(partial(self._read_headers, files), self._on_headers)

    def _start(self, work: Callable[[], _T], then: Callable[[_T, float], None]) -> None:
        def finish(future: Future[_T], now: float) -> None:
            self._is_busy = False
            if error := future.exception():
                self._on_error(error, now)
            else:
                then(future.result(), now)

        self._is_busy = True
        self._thread.submit(work, finish)

    def _start_write(self, now: float) -> None:
        if not (batch := self.queue.peek(min(FILE_BYTES, self._size // MIN_FILES), now)):
            return
        cache, parent = batch[0][0].cache, batch[0][0].parent
        records = [Record(chunk.hash, chunk.content, groups) for chunk, groups in batch]
        blank = format.blank_header(cache.namespace, parent.hash if parent else None, records)
        size = len(format.encode(blank)) + sum([padded(cache.sizes[p]) for p in blank.parts(cache)])
        file = File(Name(next(self._numbers), cache.namespace.digest), size)
        if _cost(file) > self._size:
            self.queue.drop_prefix()
            self._warn(now, "a chunk takes %d bytes on disk, more than --disk-size", _cost(file))
            return
        if parent and (saved := self._index.get(cache.namespace, parent.hash)):
            self._index.touch(saved.files[0])
        self._evict(self.used + _cost(file) - self._size)
        if not self._doomed:
            self._submit_write(file, blank, batch)

    def _submit_write(self, file: File, blank: Header, batch: Batch) -> None:
        self.queue.pop(batch)
        self.used += _cost(file)
        self.budget.left -= file.size
        write = self._write = _Write(file, {chunk for chunk, _ in batch})
        slots = [c.slots[part] or () for c, groups in batch for part in c.cache.parts_of(groups)]
        work = partial(self._folder.write, file.name, blank, self._pool, slots, write.is_stale)
        self._start(work, self._on_written)

    def _evict(self, length: int) -> None:
        """Doom the least recently used files, to free that many bytes and to bound the index."""
        while self._index.files and (length > 0 or self._index.chunks > MAX_CHUNKS):
            self._index.remove(file := next(iter(self._index.files)))
            self._doomed.append(file)
            self.counters.evicted_files += 1
            length -= _cost(file)

    def _read_headers(self, files: list[File]) -> dict[File, Header | Exception]:
        found: dict[File, Header | Exception] = {}
        for file in files:
            try:
                found[file] = self._folder.read_header(file.name, file.size)
            except (OSError, BadFile) as error:
                found[file] = error.with_traceback(None)
        return found

    def _on_headers(self, found: dict[File, Header | Exception], now: float) -> None:
        while self.unread and self.unread[0] in found:  # a reset may have taken some
            file = self.unread.popleft()
            if isinstance(header := found[file], Header):
                self._add(file, header, now)
            else:
                self._reject(file, header, now)
        if not self.unread:
            log.info("recovered %d files from %s", len(self._index.files), self._folder.path)

    def _on_written(self, header: Header | None, now: float) -> None:
        assert self._write
        write, self._write = self._write, None
        if header is None:
            write.file.name = write.file.name._replace(kind="tmp")
            self.queue.dropped += len(write.chunks)
        else:
            self.counters.written_bytes += write.file.size
        if header is None or write.is_reset:
            self._doomed.append(write.file)
        else:
            self._add(write.file, header, now)

    def _add(self, file: File, header: Header, now: float) -> None:
        try:
            self._index.add(file, header)
        except BadFile as error:
            self._reject(file, error, now)

    def _on_deleted(self, count: int, _: None, now: float) -> None:
        for file in [self._doomed.popleft() for _ in range(count)]:
            self.used -= _cost(file)
            file.unlink_chunks()

    def _on_reset_begun(self, name: Name, future: Future[None], now: float) -> None:
        self._resets.append(name)
        if not future.exception():  # or else it is safe only once the files are deleted
            self._unsafe.discard(name)

    def _on_ended(self, names: list[Name], _: None, now: float) -> None:
        del self._resets[: len(names)]
        self._unsafe.difference_update(names)

    def _on_error(self, error: BaseException, now: float) -> None:
        """Pause. A deletion is then tried again, and a write is not."""
        self.counters.write_errors += 1
        self._resume_at = now + PAUSE_S
        self._warn(now, "cannot write in %s: %s", self._folder.path, error)
        if write := self._write:
            self._on_written(None, now)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._evict(_cost(write.file))  # so that new chunks still replace old ones

    def _reject(self, file: File, error: BaseException, now: float) -> None:
        self._doomed.append(file)
        self.counters.bad_files += 1
        self._warn(now, "deleting %s: %s", self._folder.path / str(file.name), error)

    def _warn(self, now: float, message: str, *arguments: object) -> None:
        if now >= self._log_at:
            self._log_at = now + LOG_INTERVAL_S
            log.warning(message, *arguments)


def _cost(file: File) -> int:
    """Return the room that a file takes, with a block for its inode and its name."""
    return padded(file.size) + BLOCK
