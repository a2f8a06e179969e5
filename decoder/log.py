"""Reading event logs: JSON Lines, plain or compressed. docs/event-log.md gives the format."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, cast

import msgspec

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

VERSION = 1
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class LogError(ValueError):
    """A log that cannot be read. The message names the file, the line and the cause."""


class PodRecord(msgspec.Struct):
    pod: str
    model: str
    groups: list[dict[str, object]] | None = None


class BatchRecord(msgspec.Struct):
    pod: str
    seq: _Count
    payload: bytes
    t: float = 0.0
    dp_rank: _Count | None = None

    def rank(self) -> int | None:
        """The publisher's rank: as recorded, or else as the payload says, if it can be read."""
        if self.dp_rank is not None:
            return self.dp_rank
        try:
            return msgspec.msgpack.decode(self.payload, type=_BatchOutline).dp_rank or 0
        except (msgspec.DecodeError, RecursionError):
            return None


class _BatchOutline(msgspec.Struct, array_like=True):
    ts: msgspec.Raw
    events: msgspec.Raw
    dp_rank: _Count | None = None


class Image(msgspec.Struct):
    hash: str
    offset: _Token


class Observed(msgspec.Struct):
    """The engine's own answer."""

    hit_tokens: _Count | None = None
    gpu_tokens: _Count | None = None
    dp_rank: _Count | None = None


class QueryRecord(msgspec.Struct):
    model: str
    tokens: list[_Token]
    id: str | int | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    mm: list[Image] | None = None
    observed: dict[str, Observed] | None = None


class ResultRecord(msgspec.Struct):
    id: str | int
    observed: dict[str, Observed] | None = None


class _Header(msgspec.Struct):
    format: Literal["kvfold-log"]
    version: int


class _Kind(msgspec.Struct):
    kind: str


Record = PodRecord | BatchRecord | QueryRecord | ResultRecord
_RECORDS: dict[str, type[Record]] = {
    "pod": PodRecord,
    "batch": BatchRecord,
    "query": QueryRecord,
    "result": ResultRecord,
}


def read_log(path: Path) -> Iterator[tuple[str, Record]]:
    """Each record, with its place for messages. Unknown kinds and fields are passed over."""
    for place, line in read_lines(path):
        try:
            record = _parse(line)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise LogError(f"{place}: {error}") from None
        if record:
            yield place, record


def read_lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each line that is not blank, with its place, from a plain or compressed file or stdin."""
    number = 0
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            for number, line in enumerate(_decompressed(cast(io.BufferedReader, file)), start=1):
                line = line.removeprefix(codecs.BOM_UTF8)
                if line.strip():
                    yield f"{path}, line {number}", line
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LogError(f"{path}{f', after line {number}' if number else ''}: {cause}") from None


def _decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    """Going by content, so that any file name and a pipe will do."""
    start = file.peek(len(_ZSTD_MAGIC))
    if start.startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(_ZSTD_MAGIC):
        return zstd.ZstdFile(file)
    return file


def _parse(line: bytes) -> Record | None:
    kind = msgspec.json.decode(line, type=_Kind).kind
    if kind == "header":
        version = msgspec.json.decode(line, type=_Header).version
        if version != VERSION:
            raise ValueError(f"the log is of version {version}, and this kvfold reads {VERSION}")
    return msgspec.json.decode(line, type=_RECORDS[kind]) if kind in _RECORDS else None
