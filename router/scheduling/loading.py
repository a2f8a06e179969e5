"""What a pod would take from its cache tier, and how long that takes. No I/O and no clock.

It follows the tier's own rule, which decoder/tier_rates.py gives. A time is counted as the work
that the pod would have prefilled in it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...cext.cost.load import work
from ...cext.cost.native import Lookup
from ...config import MediumWeights
from ...decoder.tier_rates import DISK, FETCH_MARGIN, POOL, REMOTE
from .constants import ATTENTION_TOKENS, MIN_PULL_TOKENS
from .costs import NO_HIT
from .target import Target


class Source(NamedTuple):
    """A tier that others can pull from, with its hit."""

    address: str
    hit_tokens: int


class TimedHit(NamedTuple):
    hit_tokens: int  # that the pod would use
    gpu_tokens: int  # of those
    work: float  # to bring the rest to the GPU


def time_loads(lookup: Lookup, targets: Sequence[Target], weights: MediumWeights) -> None:
    """After `update`, work out what each target would take from its tier, and how soon."""
    tiered = [target for target in targets if target.tier is not None]
    hits = [lookup.hits.get(target.cache, NO_HIT) for target in tiered]
    sources = pull_sources(tiered, [hit.in_pool for hit in hits]) if lookup.may_pull else {}
    lookup.timed, lookup.sources = {}, {}
    for target, hit in zip(tiered, hits, strict=True):
        by_medium = hit.by_medium
        if source := source_for(target, sources, by_medium):
            lookup.sources[target] = source.address
        is_loaded = source or hit.hit_tokens > by_medium.get("GPU", 0)
        if is_loaded and (timed := timed_hit(target, by_medium, source, weights)):
            lookup.timed[target] = timed


def pull_sources(targets: Sequence[Target], pool_hits: Sequence[int]) -> dict[str, Source]:
    """Return each namespace's longest hit in a pool. Of equal ones, take the least used pod's."""
    best: dict[str, tuple[int, int, str]] = {}
    for target, hit in zip(targets, pool_hits, strict=True):
        if hit >= MIN_PULL_TOKENS and (tier := target.tier) and tier.pull_address:
            offer = hit, -target.last_assigned, tier.pull_address
            best[tier.namespace] = max(offer, best.get(tier.namespace, offer))
    return {namespace: Source(address, hit) for namespace, (hit, _, address) in best.items()}


def source_for(
    target: Target, sources: Mapping[str, Source], by_medium: Mapping[str, int]
) -> Source | None:
    """Return the source that would add to what the target has in memory, if there is one."""
    tier = target.tier
    if not (tier and tier.pull_address and (source := sources.get(tier.namespace))):
        return None
    gain = source.hit_tokens - by_medium.get("GPU", 0) - by_medium.get(POOL, 0)
    return source if gain >= MIN_PULL_TOKENS and source.address != tier.pull_address else None


def timed_hit(
    target: Target, by_medium: Mapping[str, int], source: Source | None, weights: MediumWeights
) -> TimedHit | None:
    """Return the hit by measured rates, or None if its weights are all that is known of it."""
    assert target.tier
    rates = {k: v for k, v in target.tier.by_medium.items() if k not in weights.model_fields_set}
    gpu, in_pool, on_disk = (by_medium.get(medium, 0) for medium in ("GPU", POOL, DISK))
    is_measured = (
        (in_pool and POOL in rates) or (on_disk and DISK in rates) or (source and REMOTE in rates)
    )
    if not (is_measured and target.is_timed) or "UNKNOWN" in by_medium:
        return None

    def load_work(tokens: int) -> float:
        if POOL in rates:
            return target.speed * rates[POOL].seconds_for(tokens)
        return (1 - weights.CPU) * tokens

    def saving(start: int, stop: int) -> float:
        return work(start, stop, ATTENTION_TOKENS) - load_work(stop - start)

    have, wait = gpu + in_pool, 0.0
    # For each hit that could be used: the work that it saves, its tokens, and its own work.
    options = [(0.0, gpu, 0.0), (saving(gpu, have), have, load_work(in_pool))]
    for medium, end in (DISK, have + on_disk), (REMOTE, source.hit_tokens if source else 0):
        if end > have and medium in rates:
            fetch = target.speed * rates[medium].seconds_for(end - have)
            if fetch < FETCH_MARGIN * saving(have, end):
                have, wait = end, max(wait, fetch)  # a pull adds to the disk's share, and overlaps
                options.append((saving(gpu, end) - wait, end, load_work(end - gpu) + wait))
        elif end > have and medium == DISK:
            total = load_work(in_pool) + (1 - weights.STORAGE) * on_disk
            options.append((work(gpu, end, ATTENTION_TOKENS) - total, end, total))
    _, tokens, needed = max(options)
    return TimedHit(tokens, gpu, needed)
