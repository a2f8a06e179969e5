"""The snapshot format, which docs/snapshots.md describes: bytes to records and back.

The fields here, and those of `Pool`, are the format. Changing one takes a new version, and a way
to read the old.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from .layout import Pool

MAGIC = b"kvfold-snapshot\n"
VERSION = 1
_NUMBER_BYTES = 8
_DIGEST_BYTES = 32
_MAP_16, _BIN_32 = b"\xde", b"\xc6"  # msgpack's tags

Piece = bytes | memoryview
_Record = TypeVar("_Record")
_Number = Annotated[int, msgspec.Meta(ge=0)]


class SnapshotError(ValueError):
    """The bytes are not a whole snapshot that this release can read."""


class SavedBlocks(msgspec.Struct):
    """A row for each block, in little-endian unsigned columns. See cext/index/blocks.pxi."""

    pools: list[Pool] = msgspec.field(name="lanes")
    has_keys: bool  # the publisher has sent an adapter, a salt or an image
    has_missed_stores: bool
    hashes: memoryview  # 64 bits: the engine hash, or an assumed block's prefix hash
    prefix_hashes: memoryview = msgspec.field(name="names")  # 64 bits; 1 is UNANCHORED
    ends: memoryview  # 32 bits: the prefix's length in tokens, or 0 if it is not linked
    ages: memoryview  # 16 bits: the larger, the longer ago it was stored
    copies: memoryview  # 16 bits for each pool; the highest is STORE_UNSEEN or PREDATES_RESET
    # Not by row, 3 x 64 bits: a hash, the assumed block that depends on it, and the pool.
    dependents: memoryview = msgspec.field(name="links")


class SavedPod(msgspec.Struct):
    """One publisher, as it was after the batch `last_seq`."""

    name: str
    dp_rank: int
    model: str
    last_seq: _Number
    fingerprint: _Number  # of that batch's payload: its length times 2**32, plus its CRC-32
    is_partial: bool
    blocks: SavedBlocks


class _Header(msgspec.Struct):
    seed: _Number


class Snapshot(NamedTuple):
    seed: int
    pods: list[SavedPod]


def encode(seed: int, pods: Iterable[SavedPod]) -> Iterator[Piece]:
    """Yield the snapshot in pieces, so that only one pod need be in memory at a time."""
    digest = hashlib.sha256()
    for piece in _pieces(seed, pods):
        digest.update(piece)
        yield piece
    yield digest.digest()


def _pieces(seed: int, pods: Iterable[SavedPod]) -> Iterator[Piece]:
    yield MAGIC + VERSION.to_bytes(_NUMBER_BYTES)
    yield from _framed(_Header(seed))
    for pod in pods:
        yield from _framed(pod)


def _framed(record: msgspec.Struct) -> list[Piece]:
    body = list(_packed(record))
    return [sum(map(len, body)).to_bytes(_NUMBER_BYTES), *body]


def _packed(value: object) -> Iterator[Piece]:
    """Yield the value's msgpack. Copying columns would keep the GIL from the event loop."""
    if isinstance(value, memoryview):
        yield from (_BIN_32 + len(value).to_bytes(4), value)
    elif isinstance(value, msgspec.Struct):
        yield _MAP_16 + len(value.__struct_fields__).to_bytes(2)
        fields = msgspec.structs.astuple(value)
        for name, field in zip(value.__struct_encode_fields__, fields, strict=True):
            yield msgspec.msgpack.encode(name)
            yield from _packed(field)
    else:
        yield msgspec.msgpack.encode(value)


def decode(data: bytes) -> Snapshot:
    if not data.startswith(MAGIC):
        raise SnapshotError("it is not a kvfold snapshot")
    version, rest = _number(memoryview(data)[len(MAGIC) : -_DIGEST_BYTES])
    if hashlib.sha256(memoryview(data)[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
        raise SnapshotError("its checksum is wrong: it is cut short or damaged")
    if version != VERSION:
        raise SnapshotError(f"it is of version {version}, and this release reads {VERSION}")
    header, rest = _record(rest, _Header)
    pods = []
    while rest:
        pod, rest = _record(rest, SavedPod)
        pods.append(pod)
    return Snapshot(header.seed, pods)


def _number(data: memoryview) -> tuple[int, memoryview]:
    return int.from_bytes(data[:_NUMBER_BYTES]), data[_NUMBER_BYTES:]


def _record(data: memoryview, shape: type[_Record]) -> tuple[_Record, memoryview]:
    size, rest = _number(data)
    try:  # from a copy, or one pod's columns would keep the whole file in memory
        return msgspec.msgpack.decode(bytes(rest[:size]), type=shape), rest[size:]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise SnapshotError(f"a record cannot be read: {error}") from None
