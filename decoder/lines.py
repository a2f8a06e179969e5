"""Reads the lines of a file or of stdin, however it was compressed or encoded."""

import codecs
import io
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["BLANK", "CutShort", "LogError", "read_lines", "zstd"]

BLANK = b" \t\r\n\0"  # after a power cut, a file may end in zeros
READ_BYTES = 1 << 18
MAX_PIECE_BYTES = 1 << 20  # however well it was packed
LISTS_AHEAD = 4  # of pieces
MAX_LINE_BYTES = 256 << 20  # several times the largest batch or request
_GZIP_MAGIC, _GZIP_FRAMING = b"\x1f\x8b", 16 + zlib.MAX_WBITS
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"  # after a first byte; pzstd writes such frames
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class LogError(ValueError):
    """A log that cannot be used. The message names the file, the line and the cause."""


class CutShort(LogError):
    """The log ends too early. What came before is valid."""


def read_lines(path: Path, on_read: Callable[[int], object] = int) -> Iterator[tuple[str, bytes]]:
    """Yield each non-blank line with its place. `on_read` gets the size of each raw read."""
    number, is_stdin = 0, str(path) == "-"
    name = "stdin" if is_stdin else str(path)

    def read() -> bytes:
        on_read(len(data := raw.read(READ_BYTES)))
        return data

    try:
        with io.FileIO(0 if is_stdin else path, closefd=not is_stdin) as raw:
            # A pipe's next read may never end, so nothing is read ahead there.
            start = os.pread(raw.fileno(), len(_ZSTD_MAGIC), 0) if raw.seekable() else b""
            is_compressed = start.startswith((_GZIP_MAGIC, _ZSTD_MAGIC))
            with closing(
                _ahead(_decompressed(read)) if is_compressed else _decompressed(read)
            ) as pieces:
                lines = chain.from_iterable(_split(_in_utf8(filter(None, pieces))))
                for number, line in enumerate(lines, start=1):
                    if len(line) > MAX_LINE_BYTES:
                        raise LogError(f"{name}, line {number}: it is over {MAX_LINE_BYTES} bytes")
                    if line := line.removeprefix(codecs.BOM_UTF8).strip(BLANK):
                        yield f"{name}, line {number}", line
    except (OSError, EOFError, UnicodeError, zlib.error, zstd.ZstdError) as error:
        kind = CutShort if isinstance(error, EOFError) else LogError
        cause = getattr(error, "strerror", None) or error
        raise kind(f"{name}{f', after line {number}' if number else ''}: {cause}") from None


def _decompressed(read: Callable[[], bytes]) -> Generator[bytes, None, None]:
    """Yield decompressed bytes. The content decides, so gzip and Zstandard files may be joined."""
    data = b""
    while True:
        while len(data := data.lstrip(b"\0")) < len(_ZSTD_MAGIC) and (more := read()):
            data += more
        decompressor: Any
        if data.startswith(_GZIP_MAGIC):
            decompressor = zlib.decompressobj(_GZIP_FRAMING)
        elif data.startswith(_ZSTD_MAGIC) or data[1:4] == _ZSTD_SKIPPABLE:
            decompressor = zstd.ZstdDecompressor()
        else:
            break
        while not decompressor.eof:
            yield (piece := decompressor.decompress(data, MAX_PIECE_BYTES))
            data = getattr(decompressor, "unconsumed_tail", b"")  # Zstandard keeps its own
            needs_input = not (decompressor.eof or data) and getattr(
                decompressor, "needs_input", not piece
            )
            if needs_input and not (data := read()):
                raise EOFError("the archive is cut short")
        data = decompressor.unused_data
    yield data
    yield from iter(read, b"")


def _ahead(pieces: Iterator[bytes]) -> Generator[bytes, None, None]:
    """Yield the pieces, which another thread reads ahead, since decompressing releases the GIL."""
    lists = _gathered(pieces)
    with ThreadPoolExecutor(1) as pool:
        coming = deque(pool.submit(next, lists, None) for _ in range(LISTS_AHEAD))
        while (some := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, lists, None))
            yield from some


def _gathered(pieces: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Yield lists of pieces, since a frame is too small to be worth a thread's hand-over."""
    some, size = [], 0
    try:
        for piece in filter(None, pieces):
            some.append(piece)
            if (size := size + len(piece)) >= MAX_PIECE_BYTES:
                yield some
                some, size = [], 0
    except Exception:
        yield some
        raise
    yield some


def _in_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the text in UTF-8. Windows PowerShell's `>` writes UTF-16."""
    pieces = chain([first := next(pieces, b"")], pieces)
    if not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield from pieces
        return
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-16")("replace"), True)
    yield from (decoder.decode(piece).encode() for piece in pieces)
    yield decoder.decode(b"", final=True).encode()


def _split(pieces: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Yield the lines that each piece completes. One that is past the limit is the last."""
    begun = bytearray()
    for piece in filter(None, pieces):
        lines = io.BytesIO(piece).readlines()  # several times as fast as `split`
        rest = b"" if piece.endswith(b"\n") else lines.pop()
        if lines and begun:
            lines[0], begun = b"".join([begun, lines[0]]), bytearray()
        begun += rest
        yield lines
        if len(begun) > MAX_LINE_BYTES:
            break
    yield [bytes(begun)]
