"""A log that can be read again and gives the same records, even if it is a pipe or still grows."""

import os
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO

import msgspec

from ...decoder.lines import zstd
from ...decoder.log import LogError, read_log
from ...decoder.records import Record

_Placed = tuple[str, Record]


class RereadableLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0  # of the records that were read
        self._stat: os.stat_result | None = None  # of a file
        self._copy: IO[bytes] | None = None  # of a pipe; it has no name, so none is left behind
        self._compressor = zstd.ZstdCompressor(level=1)

    def read(self, on_read: Callable[[int], object]) -> Iterator[_Placed]:
        """Read it for the first time. The caller may stop early."""
        if str(self._path) != "-" and self._path.is_file():
            self._stat = self._path.stat()
        for place, record in read_log(self._path, on_read):
            if not self._stat:
                self._add_to_copy(self._compressor.compress(msgspec.json.encode(record) + b"\n"))
            self._count += 1
            yield place, record

    def reread(self) -> Iterator[_Placed]:
        """Yield the records that `read` did. Raises `LogError` if they are gone."""
        path = self._path
        if self._copy:
            self._add_to_copy(self._compressor.flush())
            self._copy.seek(0)
            path = Path(f"/dev/fd/{self._copy.fileno()}")
        elif self._stat and not _has_only_grown(path, self._stat):
            raise LogError(f"{path}: it has been moved or replaced since it was first read")
        return islice(read_log(path), self._count)

    def _add_to_copy(self, data: bytes) -> None:
        try:
            self._copy = self._copy or tempfile.TemporaryFile()  # noqa: SIM115
            if data:
                self._copy.seek(0, os.SEEK_END)
                self._copy.write(data)
        except OSError as error:
            said = f"cannot keep a copy in {tempfile.gettempdir()}: {error.strerror}"
            raise LogError(f"{self._path}: {said}; give the log as a file") from None


def _has_only_grown(path: Path, before: os.stat_result) -> bool:
    try:
        now = path.stat()
    except OSError:
        return False
    is_rewritten = now.st_size == before.st_size and now.st_mtime_ns != before.st_mtime_ns
    return os.path.samestat(now, before) and now.st_size >= before.st_size and not is_rewritten
