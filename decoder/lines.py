"""The lines of a file or of stdin, however it was compressed or encoded."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["BLANK", "CutShort", "LogError", "read_lines", "zstd"]

BLANK = b" \t\r\n\0"  # after a power cut, a file may end in zeros
READ_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class LogError(ValueError):
    """A log that cannot be used. The message names the file, the line and the cause."""


class CutShort(LogError):
    """What came before is sound."""


class _Counted(io.RawIOBase):
    def __init__(self, file: io.FileIO, on_read: Callable[[int], object]) -> None:
        self._file, self._on_read = file, on_read
        self.ends_in_zeros = False  # what has been read so far

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._on_read(size := self._file.readinto(buffer) or 0)
        self.ends_in_zeros = (
            not any(buffer[max(0, size - 16) : size]) if size else self.ends_in_zeros
        )
        return size


def read_lines(path: Path, on_read: Callable[[int], object] = int) -> Iterator[tuple[str, bytes]]:
    """Each line that is not blank, with its place. `on_read` is told of the bytes as stored."""
    number, is_stdin = 0, str(path) == "-"
    name = "stdin" if is_stdin else str(path)
    try:
        with io.FileIO(0 if is_stdin else path, closefd=not is_stdin) as raw:
            file = _decompressed(io.BufferedReader(counted := _Counted(raw, on_read), READ_BYTES))
            for number, line in enumerate(_in_utf8(file), start=1):
                if line := line.removeprefix(codecs.BOM_UTF8).strip(BLANK):
                    yield f"{name}, line {number}", line
    except (OSError, EOFError, UnicodeError, zlib.error, zstd.ZstdError) as error:
        is_padding = "Unknown frame" in str(error) and counted.ends_in_zeros
        kind = CutShort if isinstance(error, EOFError) or is_padding else LogError
        cause = getattr(error, "strerror", None) or error
        raise kind(f"{name}{f', after line {number}' if number else ''}: {cause}") from None


def _decompressed(file: "io.BufferedReader[_Counted]") -> Any:
    """Going by content, so that any file name and a pipe will do."""
    start = file.peek(len(_ZSTD_MAGIC))
    if start.startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(_ZSTD_MAGIC):
        return zstd.ZstdFile(file)
    return file


def _in_utf8(file: Any) -> Iterable[bytes]:
    """Windows PowerShell's `>` writes UTF-16."""
    if not file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return cast(Iterable[bytes], file)
    return (line.encode() for line in io.TextIOWrapper(file, "utf-16", "replace"))
