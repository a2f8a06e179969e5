"""The messages between the connector's two sides, which go through vLLM's own channels."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ..client import ChunkBlocks
from ..layout import Namespace
from ..planner import Store
from .adapters import Adapter


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """A worker's namespace. Only workers see the pages and attention back end."""

    namespace: Namespace


@dataclass
class Plan(KVConnectorMetadata):
    loads: dict[str, list[ChunkBlocks] | None] = field(default_factory=dict)  # None is to fail
    stores: dict[int, Store] = field(default_factory=dict)
    adapters: dict[str | int, Adapter] = field(default_factory=dict)  # of those loads and stores


@dataclass
class Stored(KVConnectorWorkerMetadata):
    store_ids: list[int]  # once for each worker that is done with it
    has_left: bool = False  # a worker's weights may have changed, so it uses the tier no more

    def aggregate(self, other: "Stored") -> "Stored":
        return Stored(self.store_ids + other.store_ids, self.has_left or other.has_left)
