"""Defines how an engine's KV cache is cut into chunks, and which engines may share them."""

import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ..config.settings import MAX_GROUPS

MAX_RANKS = 1024
Name = Annotated[str, Meta(min_length=1, max_length=1024)]
BlockSize = Annotated[int, Meta(ge=1, le=65_536)]  # tokens
Ranks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_PageBytes = tuple[Annotated[int, Meta(ge=0, le=1 << 40)], ...]


class Group(Struct, frozen=True, forbid_unknown_fields=True):
    kind: Literal["full_attention", "sliding_window", "mamba"]
    block_size: BlockSize
    window: Annotated[int, Meta(ge=0, lt=10**9)] = 0  # tokens, with the one being computed


class Layout(Struct, frozen=True, forbid_unknown_fields=True):
    identity: Name  # stands for all else that decides the bytes: weights, types, back end, release
    groups: Annotated[tuple[Group, ...], Meta(min_length=1, max_length=MAX_GROUPS)]
    # For each pipeline stage, the bytes of one block of each group on one rank.
    page_bytes: Annotated[tuple[_PageBytes, ...], Meta(min_length=1, max_length=MAX_RANKS)]
    lookahead: Annotated[int, Meta(ge=0, le=256)] = 0  # tokens past a chunk that its hash covers


class Namespace:
    """All that engines must agree in to share chunks. Raises `ValueError` if it is inconsistent.

    `block_size` is the tokens in a chunk. With `mla`, the ranks of a stage share one copy.
    """

    def __init__(
        self, model: str, layout: Layout, block_size: int, world_size: int = 1, mla: bool = False
    ) -> None:
        _check(layout, block_size, world_size)
        self.model, self.layout, self.block_size = model, layout, block_size
        self.world_size, self.mla = world_size, mla
        facts = msgspec.msgpack.encode((model, layout, block_size, world_size, mla))
        self.digest = hashlib.sha256(facts).hexdigest()[:32]
        self.copies = len(layout.page_bytes) if mla else world_size
        # For each group: the last chunks that a hit needs (0 for all), and the last blocks of a
        # chunk that are kept. A hit ends where a chunk does, so no earlier block can matter.
        reaches = [_reach(group) for group in layout.groups]
        self.windows = tuple(-(-reach // block_size) for reach in reaches)
        self.pages = tuple(
            -(-min(reach or block_size, block_size) // group.block_size)
            for reach, group in zip(reaches, layout.groups, strict=True)
        )

    def copy_of(self, rank: int) -> int:
        return rank * self.copies // self.world_size

    def bytes_per_token(self, rank: int) -> float:
        """Return what a token adds to a rank's load. Windows count only if there is no more."""
        sizes = self.part_bytes(rank)
        full = [size for size, window in zip(sizes, self.windows, strict=True) if not window]
        return max(1, sum(full or sizes)) / self.block_size

    def part_bytes(self, rank: int) -> list[int]:
        """Return, for each group, the bytes of one chunk that this rank stores."""
        stages = self.layout.page_bytes
        sizes = stages[rank * len(stages) // self.world_size]
        return [pages * size for pages, size in zip(self.pages, sizes, strict=True)]


def _reach(group: Group) -> int:
    """Return how many tokens before a hit's end the group needs; 0 for all."""
    if group.kind == "sliding_window":
        return max(1, group.window - 1)
    return 1 if group.kind == "mamba" else 0


def _check(layout: Layout, block_size: int, world_size: int) -> None:
    for number, group in enumerate(layout.groups):
        if block_size % group.block_size:
            sizes = f"blocks of {group.block_size} tokens, which do not make up {block_size}"
            raise ValueError(f"group {number} has {sizes}")
        if (group.kind == "sliding_window") != (group.window > 0):
            raise ValueError(f"group {number} is {group.kind} with a window of {group.window}")
    if any(len(stage) != len(layout.groups) for stage in layout.page_bytes):
        raise ValueError(f"`page_bytes` needs {len(layout.groups)} sizes a stage, one a group")
    if world_size % len(layout.page_bytes):
        raise ValueError(f"{world_size} ranks do not make {len(layout.page_bytes)} equal stages")
    if len(layout.groups) == MAX_GROUPS and all(map(_reach, layout.groups)):
        raise ValueError(f"without full attention, the limit is {MAX_GROUPS - 1} groups")
