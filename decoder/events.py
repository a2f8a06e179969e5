"""KV-cache events. Fields have their wire names and hold what was sent, or None."""

from dataclasses import dataclass, field
from enum import StrEnum

BlockHash = int | bytes


class Medium(StrEnum):
    """Where a block is cached, fastest first. `Medium(event.medium)` takes any spelling or None."""

    GPU = "GPU"
    CPU = "CPU"
    STORAGE = "STORAGE"
    UNKNOWN = "UNKNOWN"

    @classmethod
    def _missing_(cls, value: object) -> "Medium":
        # Releases that send no medium have only the GPU pool.
        spelling = str(value or "gpu")
        return _SPELLINGS.get(spelling.lower(), cls.UNKNOWN) if spelling.isascii() else cls.UNKNOWN


_SPELLINGS = {
    "gpu": Medium.GPU,
    **dict.fromkeys(("cpu", "cpu_pinned"), Medium.CPU),
    **dict.fromkeys(("storage", "fs", "obj", "disk", "external"), Medium.STORAGE),
}


@dataclass(slots=True, kw_only=True)
class BlockStored:
    """Each block has one more copy. `token_ids` may span blocks that `block_hashes` leaves out."""

    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None = None
    token_ids: list[int] | list[list[int]]  # SGLang under EAGLE sends [token, next] pairs
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[object] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    lookahead_token_ids: list[list[int] | None] | None = None
    # Only SGLang sends the rest.
    cache_salt: str | None = None
    request_cache_salt: str | None = None
    mm_routing_spans: list[object] | None = None
    metadata: dict[str, object] | None = None


@dataclass(slots=True, kw_only=True)
class BlockRemoved:
    """Each block has one copy fewer. Their descendants stay."""

    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None
    ownership: str | None = None


@dataclass(slots=True)
class AllBlocksCleared:
    """The GPU pool is empty, in every group."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


@dataclass(slots=True)
class EventBatch:
    """The events that one engine step published."""

    ts: float
    events: list[Event]
    dp_rank: int | None = None
    unknown_types: list[str] = field(default_factory=list)  # of the events left out of `events`
