"""A hybrid model's KV-cache groups, and which of their blocks a recording's pods cached."""

from collections import Counter, defaultdict
from enum import Enum, auto
from typing import NamedTuple

from ...decoder import BlockStored, DecodeError, decode_batch
from ..log.publishers import Rank

SAMPLED_BATCHES = 2000  # of each pod
MIN_SHARE = 0.05  # of a group's stores; fewer are taken for exceptions


class Keeps(Enum):
    """The blocks that a group caches. vLLM's release and its retention interval decide."""

    ALL = auto()
    STEP_ENDS = auto()  # mamba up to 0.28: the state after each prefill chunk and decoded block
    CHECKPOINTS = auto()  # since 0.29: for the prompt's end, and full attention's longer hit
    CHECKPOINTS_AND_REPLY = auto()  # mamba since 0.35: and at the reply's end


class Group(NamedTuple):
    """One group, or several that are `alike`. With only its size, it is of full attention."""

    size: int  # tokens in a block
    window: int = 0
    chunk: int = 0  # of local attention
    is_mamba: bool = False
    keeps: Keeps = Keeps.ALL
    alike: int = 1

    @property
    def is_full(self) -> bool:
        return not (self.window or self.chunk or self.is_mamba)

    def first_needed(self, tokens: int) -> int:
        """Return the first token whose block it needs, to go on after so many."""
        if self.chunk:
            return tokens - tokens % self.chunk
        reach = 1 if self.is_mamba else max(self.window - 1, 1) if self.window else tokens
        return max(tokens - reach, 0)


Layout = tuple[Group, ...]  # in the engine's order; empty if all are of full attention


def block_tokens(layout: Layout) -> int:
    """Return what a block of the pool counts for in a cache's size. All take the same memory."""
    return next((group for group in layout if group.is_full), layout[0]).size


class Observed:
    """What one pod's events show of its pool."""

    def __init__(self) -> None:
        self.peak_blocks = 0  # on its GPU, in all groups
        self._batches = 0
        self._stores: dict[int, Counter[str]] = defaultdict(Counter)  # by group

    def note(self, rank: Rank, payload: bytes) -> None:
        """Take a batch that has just been applied."""
        cache = rank.sequencer.cache
        if all(group.is_full for group in cache.groups):
            return
        self.peak_blocks = max(self.peak_blocks, cache.blocks.get("GPU", 0))
        if self._batches < SAMPLED_BATCHES:
            self._batches += 1
            self._count(rank, payload)

    def layout(self, rank: Rank) -> Layout:
        groups = Counter(
            Group(
                each.size,
                (each.window or 0) * each.is_windowed,
                (each.declared.attention_chunk_size or 0) * each.is_chunked_local,
                each.is_mamba,
                Keeps.ALL if each.is_full else self._keeps(each.idx, is_mamba=each.is_mamba),
            )
            for each in rank.sequencer.cache.groups
            if each.size
        )
        layout = tuple(group._replace(alike=count) for group, count in groups.items())
        return () if all(group.is_full for group in layout) else layout

    def _count(self, rank: Rank, payload: bytes) -> None:
        try:
            events = decode_batch(payload).events
        except DecodeError:
            return
        cache = rank.sequencer.cache
        groups = {group.idx: group for group in cache.groups if group.size}
        stores = [
            (group, len(event.block_hashes), len(event.token_ids) // group.size)
            for event in events
            if isinstance(event, BlockStored) and event.medium in (None, "GPU")
            if (group := groups.get(event.group_idx or 0)) and event.block_size == group.size
        ]
        # A state that is cached as its request ends comes with no store of another kind of group.
        is_alone = all(group.is_mamba for group, _, _ in stores)
        for group, named, spanned in stores:
            # Where a hit's step has several blocks, those that no window needs are never named.
            has_gaps = named < spanned and (group.is_mamba or group.size == cache.hit_step)
            counts = self._stores[group.idx]
            counts.update(all=1, empty=not named, gaps=has_gaps, alone=is_alone and named > 0)

    def _keeps(self, idx: int, *, is_mamba: bool) -> Keeps:
        """A store spans all new tokens, but names only the blocks that are cached."""
        counts = self._stores[idx]
        is_empty, has_gaps = (
            counts[name] > MIN_SHARE * counts["all"] for name in ("empty", "gaps")
        )
        if not is_mamba:
            return Keeps.CHECKPOINTS if is_empty or has_gaps else Keeps.ALL
        if is_empty:
            return Keeps.CHECKPOINTS_AND_REPLY if counts["alone"] else Keeps.CHECKPOINTS
        return Keeps.STEP_ENDS if has_gaps else Keeps.ALL
