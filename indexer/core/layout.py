"""A publisher's KV-cache groups, from what its events have shown and what was declared."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from ...config import GroupConfig

GPU, CPU, STORAGE = 0, 1, 2  # media are numbered in the order of decoder.Medium
WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
SPARSE_KINDS = (*WINDOW_KINDS, "chunked_local_attention", "mamba")
USUAL_RATIO = 8  # at most, between the block sizes of two groups


class Pool(msgspec.Struct, frozen=True):
    """One group on one medium, as its stores show it. What they have not shown is 0 or empty."""

    group_idx: int
    medium: int
    owner: int  # 0 for the engine, 1 for its `kvcr` offloader
    kind: str
    size: int  # tokens in a block
    window: int
    lookahead: int  # tokens past a block that its hash covers
    margin: int  # tokens at a prompt's end that are never part of a hit
    part: int  # tokens in a partial block
    chunk: int  # off the GPU: the greatest common divisor of where its chunks end
    size_is_sure: bool  # a store that cannot be a partial block has shown it
    confirmed: bool  # it has shared a range or a hash with another group
    lapsed: bool  # it has been missing from many batches in a row
    lists_whole_chunks: bool  # a store is one chunk and lists all its blocks, not just the last
    stands_alone: bool  # its stores have tokens and no group, as LMCache's and SGLang's do
    pinned: bool  # it is SGLang's host cache


@dataclass
class Group:
    """One KV-cache group. Events overrule a declaration only in the block size."""

    declared: GroupConfig
    kind: str | None = None
    window: int | None = None
    size: int = 0
    size_is_sure: bool = False
    part: int = 0
    chunks: dict[int, int] = field(default_factory=dict)  # by slower medium

    @property
    def idx(self) -> int:
        return self.declared.group_idx

    @property
    def is_mamba(self) -> bool:
        return self.kind == "mamba"

    @property
    def is_windowed(self) -> bool:
        return self.kind in WINDOW_KINDS and bool(self.window)

    @property
    def is_chunked_local(self) -> bool:
        return self.kind == "chunked_local_attention" and bool(self.declared.attention_chunk_size)

    @property
    def is_full(self) -> bool:
        """Whether it needs every block. An unknown kind counts as full, which predicts less."""
        return not (self.is_mamba or self.is_windowed or self.is_chunked_local)


class Layout:
    def __init__(self, pools: Iterable[Pool], declared: Sequence[GroupConfig]) -> None:
        known = [pool for pool in pools if pool.size or pool.kind or pool.chunk]
        defining = _without_bogus_groups([pool for pool in known if pool.medium == GPU]) or known
        self.groups = _merge(defining, [pool for pool in known if pool.medium != GPU], declared)
        self.standalone = {pool.medium: pool for pool in known if pool.stands_alone}
        self.lookahead = max((pool.lookahead for pool in defining), default=0)
        self.margin = max([1, *(pool.margin for pool in defining)])

    def wrong_declaration(self) -> str | None:
        for group in self.groups:
            declared = group.declared.block_size
            if declared and group.size and declared != group.size:
                sizes = f"block_size {declared}, but its events have {group.size}"
                return f"group {group.idx} is declared with {sizes}"
        return None


def _without_bogus_groups(pools: list[Pool]) -> list[Pool]:
    """Return the pools that look real: they have stored what others did, or at least fit in."""
    return [
        pool for pool in pools if not pool.lapsed and (pool.confirmed or _fits_in(pool, pools))
    ] or pools


def _fits_in(pool: Pool, pools: list[Pool]) -> bool:
    """Whether its number skips none and, after a full group, it is sparse and of like size."""
    earlier = [other for other in pools if other.group_idx < pool.group_idx]
    full = next((other for other in earlier if other.kind not in SPARSE_KINDS), None)
    if len(earlier) < pool.group_idx or not full:
        return len(earlier) == pool.group_idx
    smaller, larger = sorted([pool.size or full.size, full.size])
    return pool.kind in SPARSE_KINDS and larger <= USUAL_RATIO * smaller


def _merge(
    defining: Iterable[Pool], slower: Iterable[Pool], declared: Sequence[GroupConfig]
) -> list[Group]:
    groups = {config.group_idx: Group(config) for config in declared}
    for pool in defining:
        group = groups.setdefault(pool.group_idx, Group(GroupConfig(group_idx=pool.group_idx)))
        group.kind, group.window = group.kind or pool.kind, group.window or pool.window
        if pool.medium == GPU:
            group.size, group.size_is_sure, group.part = pool.size, pool.size_is_sure, pool.part
    for pool in slower:
        if pool.chunk and pool.group_idx in groups:
            chunks = groups[pool.group_idx].chunks
            chunks[pool.medium] = math.gcd(chunks.get(pool.medium, 0), pool.chunk)
    for group in groups.values():
        group.window = group.declared.sliding_window or group.window
        implied = "sliding_window" if group.declared.sliding_window else None
        group.kind = group.declared.kind or group.kind or implied
    return list(groups.values())
