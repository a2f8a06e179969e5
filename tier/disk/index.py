"""Tracks the files on disk and the chunks in them, in order of use. No I/O and no clock.

The invariants:
- A file is used later than those that continue it, so eviction takes prefixes from their ends.
- A bad file can go from the middle of a prefix. Its chunks then stay as holes, with no file, for as
  long as they have children. What follows them is of use again once they are written anew.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..announcer import Announcer
from ..catalog import Chunk, NamespaceCache
from ..layout import Namespace
from ..protocol import Content
from .folder import Name
from .format import CHECKSUM_BYTES, BadFile, Header, padded

UNKNOWN = Content(b"")


@dataclass(eq=False, slots=True)
class File:
    name: Name
    size: int
    parent: "File | None" = None  # has the chunk before its first
    chunks: list["DiskChunk"] = field(default_factory=list)

    def unlink_chunks(self) -> None:
        """Break the cycles in a forgotten namespace, as the server seldom collects them."""
        for chunk in self.chunks:
            chunk.files, chunk.places = (), []
            below: Chunk = chunk
            while parent := below.parent:
                below.parent, below = None, parent
        self.parent, self.chunks = None, []


class Place(NamedTuple):
    file: File
    offset: int
    checksum: bytes


class DiskChunk(Chunk):
    """A chunk whose ready parts are on disk. Groups that came late lie in further files."""

    __slots__ = ("files", "places")

    def __init__(self, cache: NamespaceCache, hash: bytes) -> None:
        super().__init__(cache, hash, None, UNKNOWN)
        self.files: tuple[File, ...] = ()
        self.places: list[Place | None] = [None] * cache.parts


class DiskCache(NamespaceCache):
    """One namespace's chunks on disk."""

    medium = "STORAGE"

    def __init__(self, namespace: Namespace) -> None:
        super().__init__(namespace)
        self.chunks: dict[bytes, DiskChunk] = {}  # type: ignore[assignment]
        self.is_in_order = True  # until a hole learns of its parent

    def in_order(self) -> Iterable[Chunk]:
        if not self.is_in_order:
            order: list[Chunk] = [chunk for chunk in self.chunks.values() if not chunk.parent]
            for chunk in order:
                order += chunk.children
            self.chunks = {chunk.hash: self.chunks[chunk.hash] for chunk in order} | self.chunks
            self.is_in_order = True
        return self.chunks.values()

    def chunk(self, hash: bytes) -> DiskChunk:
        """Return that chunk, which is a hole if it is new."""
        if hash not in self.chunks:
            self.chunks[hash] = DiskChunk(self, hash)
        return self.chunks[hash]

    def contradicts(self, header: Header) -> bool:
        """Return whether the file gives a chunk a second parent, or makes it its own ancestor."""
        hashes = [header.parent, *(record.hash for record in header.chunks)]
        fills_a_hole = False
        for parent, record in zip(hashes, header.chunks, strict=False):
            if chunk := self.chunks.get(record.hash):
                if chunk.content is UNKNOWN:
                    fills_a_hole = True
                elif (chunk.parent.hash if chunk.parent else None) != parent:
                    return True
        root: Chunk | None = self.chunks.get(header.parent or b"") if fills_a_hole else None
        while root and root.parent:
            root = root.parent
        return len(set(hashes)) < len(hashes) or bool(root and root.hash in hashes[1:])


class Index:
    def __init__(self, announcer: Announcer) -> None:
        self.files: OrderedDict[File, None] = OrderedDict()  # the least recently used first
        self._announcer = announcer
        self._caches: dict[str, DiskCache] = {}

    @property
    def chunks(self) -> int:
        return sum([len(cache.chunks) for cache in self._caches.values()])

    def cache_of(self, namespace: Namespace) -> DiskCache:
        if namespace.digest not in self._caches:
            self._caches[namespace.digest] = DiskCache(namespace)
        return self._caches[namespace.digest]

    def get(self, namespace: Namespace, hash: bytes) -> DiskChunk | None:
        chunk = self.cache_of(namespace).chunks.get(hash)
        return chunk if chunk and chunk.files else None

    def use(self, namespace: Namespace, hashes: list[bytes]) -> list[Chunk | None]:
        """Return each hash's chunk, or None, and make their files the most recently used."""
        known = map(self.cache_of(namespace).chunks.get, hashes)
        chunks = [chunk if chunk and chunk.files else None for chunk in known]
        for file in reversed({file: None for chunk in chunks if chunk for file in chunk.files}):
            self.files.move_to_end(file)
        return list(chunks)

    def touch(self, file: File | None) -> None:
        while file and file in self.files:
            self.files.move_to_end(file)
            file = file.parent

    def newest(self, count: int) -> list[File]:
        return list(itertools.islice(reversed(self.files), count))

    def add(self, file: File, header: Header) -> None:
        """Take the file's chunks, or raise `BadFile` and take none."""
        cache = self._caches.get(file.name.digest) or self.cache_of(header.namespace())
        if cache.contradicts(header):
            raise BadFile("its chunks do not follow one another as a prompt's do")
        offset = file.size - sum([padded(cache.sizes[part]) for part in header.parts(cache)])
        checksums = (
            header.checksums[at : at + CHECKSUM_BYTES] for at in itertools.count(0, CHECKSUM_BYTES)
        )
        parent = cache.chunk(header.parent) if header.parent else None
        file.parent = parent.files[0] if parent and parent.files else None
        for record in header.chunks:
            chunk = cache.chunk(record.hash)
            if chunk.content is UNKNOWN:
                chunk.content, chunk.parent = record.content, parent
                if parent:
                    parent.children.add(chunk)
                    cache.is_in_order &= not chunk.children
            for part, checksum in zip(cache.parts_of(record.groups), checksums, strict=False):
                chunk.places[part], chunk.ready[part] = Place(file, offset, checksum), True
                offset += padded(cache.sizes[part])
            chunk.files += (file,)
            file.chunks.append(chunk)
            parent = chunk
        self.files[file] = None
        self.touch(file.parent)
        self._announcer.note(list(file.chunks))

    def remove(self, file: File) -> None:
        del self.files[file]
        for chunk in reversed(file.chunks):
            chunk.files = tuple([each for each in chunk.files if each is not file])
            for part, place in enumerate(chunk.places):
                if place and place.file is file:
                    chunk.places[part], chunk.ready[part] = None, False
            self._announcer.removed(chunk)
        self._announcer.note([chunk for chunk in file.chunks if chunk.files])
        cache = self._caches[file.name.digest]
        last: DiskChunk | None = file.chunks[-1]
        while last and not (last.files or last.children):
            del cache.chunks[last.hash]
            self._announcer.removed(last)
            if last.parent:
                last.parent.children.remove(last)
            last = cache.chunks[last.parent.hash] if last.parent else None
        file.parent, file.chunks = None, []

    def forget(self, digest: str) -> list[File]:
        """Drop a whole namespace, without announcing each chunk, and return its files."""
        if cache := self._caches.pop(digest, None):
            cache.chunks.clear()
        files = [file for file in self.files if file.name.digest == digest]
        for file in files:
            del self.files[file]
        return files
