"""What the server knows of one registered client."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from . import protocol as p
from .catalog import Chunk, NamespaceCache
from .leases import Lease
from .rates import LoadRate


@dataclass(eq=False)
class Session:
    status: p.ClientStatus
    cache: NamespaceCache
    mapping_id: bytes | None
    last_seen: float
    lease: Lease | None = None

    def __post_init__(self) -> None:
        namespace, rank = self.cache.namespace, self.status.rank or 0
        self.load_rate = LoadRate(namespace.world_size)  # shared by all clients of an engine
        self.sizes = namespace.part_bytes(rank)
        first = namespace.copy_of(rank)
        self.parts = list(range(first, self.cache.parts, namespace.copies))  # by group

    def resolve(self, hashes: Iterable[bytes]) -> Iterator[Chunk | None]:
        """Return each hash's chunk. Only a session finds chunks, so none leaves its namespace."""
        return map(self.cache.chunks.get, hashes)

    def leading(self, hashes: list[bytes]) -> list[Chunk]:
        """Return the chunks that the pool has of a prompt, from its start.

        A hash covers its prefix, and a chunk needs its parent, so it is enough to find the last.
        """
        chunks, run = self.cache.chunks, []
        count = bisect_left(hashes, True, key=lambda hash: hash not in chunks)
        chunk = chunks.get(hashes[count - 1]) if count else None
        while chunk is not None:
            run.append(chunk)
            chunk = chunk.parent
        return run[::-1] if len(run) == count else []
