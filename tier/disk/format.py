"""The format of one file, which holds consecutive chunks of one namespace. No I/O.

A file is a preamble, a header in msgpack, and the parts in the header's order. The header and each
part are padded with zeros to a multiple of `BLOCK`, so that parts can be read with `O_DIRECT`.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta, Struct

from ..catalog import NamespaceCache
from ..layout import BlockSize, Layout, Name, Namespace, Ranks
from ..protocol import Content, Hash

MAGIC, VERSION = b"KVFOLDKV", 1
PREAMBLE = struct.Struct("<8sII8s")  # the magic, the version, the header's length and checksum
BLOCK = 4096
CHECKSUM_BYTES = 8


class BadFile(Exception):
    """A file is torn, corrupt, or not of this format."""


class Record(Struct, frozen=True, array_like=True):
    hash: Hash
    content: Content
    groups: tuple[Annotated[int, Meta(ge=0)], ...]  # each has a part for every copy


class Header(Struct, frozen=True):
    model: Name
    layout: Layout
    block_size: BlockSize
    world_size: Ranks
    mla: bool
    parent: Hash | None  # of the first chunk
    chunks: Annotated[list[Record], Meta(min_length=1)]
    checksums: bytes  # of the parts, end to end

    def namespace(self) -> Namespace:
        return Namespace(self.model, self.layout, self.block_size, self.world_size, self.mla)

    def parts(self, cache: NamespaceCache) -> Iterator[int]:
        """Yield the numbers of the file's parts, in order."""
        return (part for record in self.chunks for part in cache.parts_of(record.groups))


def blank_header(namespace: Namespace, parent: bytes | None, records: list[Record]) -> Header:
    """Return a header whose checksums are zeros. It is as long as the final one."""
    parts = namespace.copies * sum(len(record.groups) for record in records)
    facts = namespace.model, namespace.layout, namespace.block_size, namespace.world_size
    return Header(*facts, namespace.mla, parent, records, bytes(CHECKSUM_BYTES * parts))


def encode(header: Header) -> bytes:
    """Return all that comes before the first part."""
    body = msgspec.msgpack.encode(header)
    head = PREAMBLE.pack(MAGIC, VERSION, len(body), checksum([body])) + body
    return head.ljust(padded(len(head)), b"\0")


def header_end(preamble: bytes) -> int:
    """Return where the header ends, given at least the file's preamble."""
    if len(preamble) < PREAMBLE.size or not preamble.startswith(MAGIC):
        raise BadFile("it does not begin as the tier's files do")
    _, version, length, _ = PREAMBLE.unpack_from(preamble)
    if version != VERSION:
        raise BadFile(f"it has format version {version}, and this release reads {VERSION}")
    return PREAMBLE.size + int(length)


def decode(head: bytes, digest: str, file_size: int) -> Header:
    """Return the header in a file's first bytes, if it fits that namespace and that size."""
    body = head[PREAMBLE.size : header_end(head)]
    if checksum([body]) != PREAMBLE.unpack_from(head)[-1]:
        raise BadFile("its header's checksum is wrong")
    try:
        header = msgspec.msgpack.decode(body, type=Header)
        cache = NamespaceCache(header.namespace())
        sizes = [cache.sizes[part] for part in header.parts(cache)]
    except (msgspec.DecodeError, ValueError, IndexError, RecursionError) as error:
        raise BadFile(f"its header is not understood: {str(error)[:200]}") from None
    if cache.namespace.digest != digest:
        raise BadFile("it is of another namespace than its name says")
    tokens = {len(record.content.tokens) for record in header.chunks}
    if tokens != {cache.token_bytes} or len(header.checksums) != CHECKSUM_BYTES * len(sizes):
        raise BadFile("its header does not fit its namespace")
    if file_size != (size := padded(header_end(head)) + sum(map(padded, sizes))):
        raise BadFile(f"it has {file_size} bytes, and should have {size}")
    return header


def checksum(pieces: Iterable[bytes | memoryview]) -> bytes:
    state = xxhash.xxh3_64()
    for piece in pieces:
        state.update(piece)
    return state.digest()


def padded(length: int) -> int:
    return -(-length // BLOCK) * BLOCK
