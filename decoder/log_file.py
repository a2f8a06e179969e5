"""Writes and rotates an event log: a private file that is valid after every write."""

import contextlib
import fcntl
import gzip
import os
import re
import stat
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import msgspec

from .lines import LogError, zstd
from .records import VERSION, Header, Record

PIECE_BYTES = 1 << 17  # encoding so much keeps the GIL for well under a millisecond
_ENCODER = msgspec.json.Encoder(enc_hook=lambda tokens: tokens.tolist())
_HEADER = Header("kvfold-log", VERSION)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": partial(gzip.compress, compresslevel=1, mtime=1),  # at 0, Python 3.11 keeps the GIL
    ".zst": zstd.compress,
}


class LogFile:
    """An open event log. Each write is whole lines, and a whole gzip member or Zstandard frame.

    Older files get a number, as in `events.000001.jsonl.gz`, so that a glob lists them in order.
    """

    def __init__(self, path: Path, keep: int | None = None) -> None:
        """Open the log, rotating one that is already there. `keep` older files may stay."""
        self.path = path
        self.size = 0
        self.can_rotate = False  # a pipe or a device cannot
        self._descriptor: int | None = None
        self._keep = keep
        self._compress = _COMPRESSORS.get(path.suffix.lower(), bytes)
        try:
            self._open()
            if self.size and self.can_rotate:
                self.rotate()
        except OSError as error:
            is_locked = isinstance(error, BlockingIOError)
            cause = "another process is recording there" if is_locked else error.strerror
            raise LogError(f"cannot record to {path}: {cause}") from None

    def append(self, records: Iterable[Record]) -> None:
        """Write the records. After an OSError, the file ends with the last write that fitted."""
        if self._descriptor is None:
            self._open()
        piece = bytearray() if self.size else bytearray(_ENCODER.encode(_HEADER) + b"\n")
        for record in records:
            piece += _line(record)
            if len(piece) >= PIECE_BYTES:
                self._write(piece)
                piece.clear()
        if piece:
            self._write(piece)

    def rotate(self) -> None:
        older = self._older()
        stem, extensions = _split(self._target.name)
        number = max(older, default=0) + 1
        with contextlib.suppress(FileNotFoundError):  # someone has moved it already
            aside = self._target.with_name(f"{stem}.{number:06}{extensions}")
            older[number] = self._target.rename(aside)
        self.close()
        for number in sorted(older, reverse=True)[self._keep :] if self._keep is not None else ():
            older[number].unlink(missing_ok=True)
        self._open()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> None:
        if str(self.path) == "-":
            self._descriptor = os.dup(1)
            return
        # For writing alone, a named pipe would not open until it had a reader.
        mode = os.O_RDWR if self.path.is_fifo() else os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._descriptor = os.open(self.path, mode, 0o600)
        found = os.fstat(self._descriptor)
        self.can_rotate = stat.S_ISREG(found.st_mode)
        self.size, self._target = found.st_size, self.path.resolve()
        try:
            if self.can_rotate:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.can_rotate and not self.size:
                os.fchmod(self._descriptor, 0o600)
        except OSError:
            self.close()
            raise

    def _write(self, piece: bytearray) -> None:
        assert self._descriptor is not None
        data = left = memoryview(self._compress(bytes(piece)))
        try:
            while left:
                left = left[os.write(self._descriptor, left) :]
        except OSError:
            if self.can_rotate:
                os.ftruncate(self._descriptor, self.size)
            raise
        self.size += len(data)

    def _older(self) -> dict[int, Path]:
        stem, extensions = map(re.escape, _split(self._target.name))
        named = re.compile(rf"{stem}\.(\d{{6,}}){extensions}").fullmatch
        found = ((named(path.name), path) for path in self._target.parent.iterdir())
        return {int(match[1]): path for match, path in found if match}


def _line(record: Record) -> bytes:
    try:
        return _ENCODER.encode(record) + b"\n"
    except UnicodeEncodeError:  # a client's salt may hold half a surrogate pair, as UTF-8 cannot
        fields = msgspec.to_builtins(record, enc_hook=_ENCODER.enc_hook)
        return _ENCODER.encode(_escaped(fields)) + b"\n"


def _escaped(value: object) -> object:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _split(name: str) -> tuple[str, str]:
    extensions = re.search(r"(?<=.)(\.[a-z]\w*){0,2}$", name, re.IGNORECASE)
    return (name[: extensions.start()], extensions[0]) if extensions else (name, "")
