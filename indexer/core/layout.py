"""A publisher's groups: what its events have shown, and what was declared."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from ...config import GroupConfig

GPU, CPU = 0, 1  # media are numbered in the order of decoder.Medium
WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
SPARSE_KINDS = (*WINDOW_KINDS, "chunked_local_attention", "mamba")
USUAL_RATIO = 8  # at most, between the block sizes of two groups


class Lane(msgspec.Struct, frozen=True):
    """One group on one medium, as its stores have shown it. What they have not is 0 or empty."""

    group_idx: int
    medium: int
    owner: int  # 0 for the engine, 1 for its `kvcr` tier
    kind: str
    size: int  # tokens in a block
    window: int
    lookahead: int  # tokens past a block that its hash covers
    margin: int  # tokens at a prompt's end that are never part of a hit
    part: int  # tokens in a partial block
    chunk: int  # on a slower tier: the greatest common divisor of where its chunks end
    size_is_sure: bool  # a store that cannot be a partial block has shown it
    confirmed: bool  # it has shared a range or a hash with another group
    lapsed: bool  # it has been missing from many batches in a row
    lists_whole_chunks: bool  # a store is one chunk and names all its blocks, not just the last
    stands_alone: bool  # its stores have tokens and no group, as LMCache's and SGLang's do
    pinned: bool  # it is SGLang's host tier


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
        """When in doubt, predict less: so is a kind that we do not know enough about."""
        return not (self.is_mamba or self.is_windowed or self.is_chunked_local)


class Layout:
    def __init__(self, lanes: Iterable[Lane], declared: Sequence[GroupConfig]) -> None:
        told = [lane for lane in lanes if lane.size or lane.kind or lane.chunk]
        defining = _without_strays([lane for lane in told if lane.medium == GPU]) or told
        self.groups = _merge(defining, [lane for lane in told if lane.medium != GPU], declared)
        self.alone = {lane.medium: lane for lane in told if lane.stands_alone}
        self.lookahead = max((lane.lookahead for lane in defining), default=0)
        self.margin = max([1, *(lane.margin for lane in defining)])

    def wrong_declaration(self) -> str | None:
        for group in self.groups:
            declared = group.declared.block_size
            if declared and group.size and declared != group.size:
                sizes = f"block_size {declared}, but its events have {group.size}"
                return f"group {group.idx} is declared with {sizes}"
        return None


def _without_strays(lanes: list[Lane]) -> list[Lane]:
    """Real groups store the same ranges. One that never has must at least look like them."""
    return [
        lane for lane in lanes if not lane.lapsed and (lane.confirmed or _fits_in(lane, lanes))
    ] or lanes


def _fits_in(lane: Lane, lanes: list[Lane]) -> bool:
    """Its number skips none, and after a full group it is a sparse one with blocks of like size."""
    earlier = [other for other in lanes if other.group_idx < lane.group_idx]
    full = next((other for other in earlier if other.kind not in SPARSE_KINDS), None)
    if len(earlier) < lane.group_idx or not full:
        return len(earlier) == lane.group_idx
    smaller, larger = sorted([lane.size or full.size, full.size])
    return lane.kind in SPARSE_KINDS and larger <= USUAL_RATIO * smaller


def _merge(
    defining: Iterable[Lane], slower: Iterable[Lane], declared: Sequence[GroupConfig]
) -> list[Group]:
    groups = {config.group_idx: Group(config) for config in declared}
    for lane in defining:
        group = groups.setdefault(lane.group_idx, Group(GroupConfig(group_idx=lane.group_idx)))
        group.kind, group.window = group.kind or lane.kind, group.window or lane.window
        if lane.medium == GPU:
            group.size, group.size_is_sure, group.part = lane.size, lane.size_is_sure, lane.part
    for lane in slower:
        if lane.chunk and lane.group_idx in groups:
            chunks = groups[lane.group_idx].chunks
            chunks[lane.medium] = math.gcd(chunks.get(lane.medium, 0), lane.chunk)
    for group in groups.values():
        group.window = group.declared.sliding_window or group.window
        implied = "sliding_window" if group.declared.sliding_window else None
        group.kind = group.declared.kind or group.kind or implied
    return list(groups.values())
