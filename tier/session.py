"""What the server knows of one registered client."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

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
    load_rate: LoadRate = field(default_factory=LoadRate)  # shared by all clients of an engine

    def __post_init__(self) -> None:
        namespace, rank = self.cache.namespace, self.status.rank or 0
        self.sizes = namespace.part_bytes(rank)
        first = namespace.copy_of(rank)
        self.parts = list(range(first, self.cache.parts, namespace.copies))  # by group

    def resolve(self, hashes: Iterable[bytes]) -> Iterator[Chunk | None]:
        """Return each hash's chunk. All operations use this, so none can leave its namespace."""
        return map(self.cache.chunks.get, hashes)
