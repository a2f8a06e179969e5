"""Decodes payload bytes to typed events, and event logs to typed records."""

from .batch import DecodeError, decode_batch
from .events import (
    AllBlocksCleared,
    BlockHash,
    BlockRemoved,
    BlockStored,
    Event,
    EventBatch,
    Medium,
)

__all__ = [
    "AllBlocksCleared",
    "BlockHash",
    "BlockRemoved",
    "BlockStored",
    "DecodeError",
    "Event",
    "EventBatch",
    "Medium",
    "decode_batch",
]
