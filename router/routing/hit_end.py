"""Why a pod's hit ends where it does, in words."""

from collections.abc import Iterator, Mapping, Sequence

from ...indexer.core.cache import CachedRanges, PodCache
from ...indexer.core.layout import Group
from ...indexer.core.rules import Rule, window_needs_its_last_blocks


def explain(
    cache: PodCache, by_medium: Mapping[str, int], ended_by: int | None, held: list[CachedRanges]
) -> str:
    """`ended_by` is a group that cannot extend the GPU's hit, and `held` is what each one has."""
    on_gpu = {each.group_idx: each for each in held if each.medium == "GPU"}
    hit = by_medium.get("GPU", 0)
    if not on_gpu:
        reason = "The pod has announced no blocks on its GPU."
    elif ended_by is None:
        reason = (
            f"No more of this prompt can hit, since hits grow by {cache.hit_step:,} tokens "
            "and a prompt's last token is always computed."
        )
    else:
        group = next(each for each in cache.groups if each.idx == ended_by)
        reason = _lack_of(group, on_gpu[ended_by], hit + cache.hit_step)
        full = [on_gpu[each.idx].runs for each in cache.groups if each.is_full]
        reach = min((runs[0][1] if runs and not runs[0][0] else 0 for runs in full), default=0)
        if reach > hit and not group.is_full:
            reason += f" Full attention alone has the first {reach:,} tokens."
    slower = [f"{medium} adds {n:,}" for medium, n in by_medium.items() if medium != "GPU"]
    return f"The GPU has {hit:,} tokens, and {' and '.join(slower)}. {reason}" if slower else reason


def _lack_of(group: Group, held: CachedRanges, wanted: int) -> str:
    """Say what the group would need for a hit of `wanted` tokens, and what it lacks of that."""
    size, window, chunk = held.block_size, group.window or 0, group.declared.attention_chunk_size
    if group.is_mamba:
        return (
            f"A hit of {wanted:,} tokens needs the state that mamba group {group.idx} had "
            "at that point, and that state is not cached."
        )
    if group.is_windowed:
        start = wanted - size * window_needs_its_last_blocks(Rule(group.idx, size), window).reach
        need = f"the last {min(window, wanted):,} of them in sliding-window group {group.idx}"
    elif group.is_chunked_local and chunk:
        start = wanted - wanted % chunk
        need = f"its last chunk of up to {chunk:,} in local-attention group {group.idx}"
    else:
        start, need = 0, f"all of them in full-attention group {group.idx}"
    end = wanted
    if group.declared.drop_last_block:
        end, need = end + size, f"{need}, and one block more"
    gap = next(_gaps(held.runs, max(0, start), end), None)
    lack = f"tokens {gap[0] + 1:,} to {gap[1]:,} are" if gap else "a block of those is"
    return f"A hit of {wanted:,} tokens needs {need}, but {lack} not cached."


def _gaps(runs: Sequence[tuple[int, int]], start: int, end: int) -> Iterator[tuple[int, int]]:
    for first, last in [*runs, (end, end)]:
        if start < min(first, end):
            yield start, min(first, end)
        start = max(start, last)
