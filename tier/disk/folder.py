"""All of the disk level's I/O. Any call may block for ever, so threads make them once it serves.

A file is named for its namespace and a number that only grows. It is written as `.tmp` and renamed
to `.kv`. An empty `.reset` file voids that namespace's files of lower numbers. Whatever has
another name, or is not a regular file, is left alone.
"""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..protocol import Slot, TierError
from . import format
from .format import BLOCK, BadFile, Header, checksum, padded

log = logging.getLogger(__name__)

SUBFOLDER = "kvfold-tier"
MAX_BUFFERS = 1024  # in one system call
_NAME = re.compile(r"([0-9a-f]{32})-([0-7][0-9a-f]{15})\.(kv|tmp|reset)")
_Move = Callable[[int, list[memoryview], int], int]


class Name(NamedTuple):
    number: int
    digest: str
    kind: str = "kv"

    def __str__(self) -> str:
        return f"{self.digest}-{self.number:016x}.{self.kind}"


class Folder:
    """The private folder in `parent`, locked until the process ends. Opening raises `TierError`."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / SUBFOLDER
        self._is_direct = True  # until the file system refuses O_DIRECT
        try:
            with contextlib.ExitStack() as on_failure:
                parent.mkdir(0o700, parents=True, exist_ok=True)
                self.path.mkdir(0o700, exist_ok=True)
                self._folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                on_failure.callback(os.close, self._folder)
                if os.fstat(self._folder).st_uid != os.geteuid():
                    raise TierError(f"{self.path} belongs to another user, who could read its KV")
                fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.fchmod(self._folder, 0o700)
                self.found = sorted(self._list())  # the names and sizes, oldest first
                on_failure.pop_all()
        except BlockingIOError:
            raise TierError(f"another tier is using {parent}; give each its own --disk") from None
        except OSError as error:
            raise TierError(f"cannot use {self.path} for --disk: {error.strerror}") from None

    def read_header(self, name: Name, size: int) -> Header:
        with self._open(name, os.O_RDONLY) as file:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)  # or the parts are read ahead
            head = os.pread(file, BLOCK, 0)
            if (end := min(format.header_end(head), size)) > len(head):
                head = os.pread(file, end, 0)
        return format.decode(head, name.digest, size)

    def read(self, name: Name, offset: int, pool: memoryview, slots: Sequence[Slot]) -> list[bytes]:
        """Read consecutive parts into their slots, and return the checksums of what came."""
        # The padding fits, since the allocator rounds a span up by more than a block.
        buffers = [pool[at : at + padded(length)] for slot in slots for at, length in slot]
        with self._open(name, os.O_RDONLY) as file:
            self._move(os.preadv, file, buffers, offset)
        return [_checksum_of(pool, slot) for slot in slots]

    def write(
        self,
        name: Name,
        blank: Header,
        pool: memoryview,
        slots: Sequence[Slot],
        is_stale: threading.Event,
    ) -> Header | None:
        """Write a file and return its header, or leave a `.tmp` file if a slot was given away."""
        checksums = b"".join([_checksum_of(pool, slot) for slot in slots])
        header = msgspec.structs.replace(blank, checksums=checksums)
        buffers = [_aligned(format.encode(header))]
        for at, length in (span for slot in slots for span in slot):
            whole = at + length // BLOCK * BLOCK
            buffers.append(pool[at:whole])
            if whole < at + length:  # copied, since the pool has another prompt's KV after it
                buffers.append(_aligned(pool[whole : at + length]))
        aside = name._replace(kind="tmp")
        with self._open(aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            self._move(os.pwritev, file, buffers, 0)
        if is_stale.is_set():
            return None
        os.rename(str(aside), str(name), src_dir_fd=self._folder, dst_dir_fd=self._folder)
        return header

    def delete(self, names: Sequence[Name]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(str(name), dir_fd=self._folder)

    def begin_reset(self, name: Name) -> None:
        with self._open(name, os.O_WRONLY | os.O_CREAT):
            os.fsync(self._folder)

    def end_resets(self, names: Sequence[Name]) -> None:
        """Delete `.reset` files, once no power cut can bring back the files that they voided."""
        os.fsync(self._folder)
        self.delete(names)

    def _list(self) -> Iterator[tuple[Name, int]]:
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if (match := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                    yield Name(int(match[2], 16), match[1], match[3]), entry.stat().st_size

    @contextlib.contextmanager
    def _open(self, name: Name, flags: int) -> Iterator[int]:
        file = os.open(str(name), flags | os.O_NOFOLLOW, 0o600, dir_fd=self._folder)
        try:
            yield file
        finally:
            os.close(file)

    def _move(self, move: _Move, file: int, buffers: list[memoryview], offset: int) -> None:
        """Fill or write all the buffers, past the page cache if the file system allows."""
        if self._is_direct:
            try:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                return _move_all(move, file, buffers, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            fcntl.fcntl(file, fcntl.F_SETFL, 0)
        _move_all(move, file, buffers, offset)
        if self._is_direct:
            log.info("%s refuses O_DIRECT, so its files go through the page cache", self.path)
            self._is_direct = False
        return None


def _move_all(move: _Move, file: int, buffers: list[memoryview], offset: int) -> None:
    left = [buffer for buffer in reversed(buffers) if buffer.nbytes]
    while left:
        if not (moved := move(file, left[: -MAX_BUFFERS - 1 : -1], offset)):
            raise BadFile("it ends too soon")
        offset += moved
        while left and moved >= len(left[-1]):
            moved -= len(left.pop())
        if moved:
            left[-1] = left[-1][moved:]


def _checksum_of(pool: memoryview, slot: Slot) -> bytes:
    return checksum(pool[at : at + length] for at, length in slot)


def _aligned(data: bytes | memoryview) -> memoryview:
    """Return a copy that starts on a page, and is padded with zeros."""
    copy = memoryview(mmap.mmap(-1, padded(len(data)), mmap.MAP_PRIVATE))
    copy[: len(data)] = data
    return copy
