"""The answer to a score request, for the REST API and for replay. docs/api.md has the fields."""

from collections.abc import Container, Sequence

import msgspec
from msgspec import UNSET, UnsetType

from ...cext.cost.native import Costs
from ...indexer import PodCache, Prompt
from ...indexer.service.indexer import Indexer
from ..scheduling.costs import NO_HIT, Lookup
from ..scheduling.target import Target
from . import hit_end

MAX_MAPPED = 64  # pods in `blocks`; each takes a pass over the prompt for every group


class PodScore(msgspec.Struct, gc=False):
    pod: str
    dp_rank: int
    hit_tokens: int
    by_medium: dict[str, int]
    score: float
    cost: dict[str, int] | UnsetType = UNSET
    ended_by_group: int | UnsetType | None = UNSET


class PodBlocks(msgspec.Struct):
    pod: str
    dp_rank: int
    hit_tokens: int
    ended_by_group: int | None
    groups: list[dict[str, object]]
    explanation: str


class RequestBlocks(msgspec.Struct):
    t: float  # when they were looked up
    prompt_tokens: int
    blocks: list[PodBlocks]


class Scores(msgspec.Struct):
    best: str | None
    prompt_tokens: int
    pods: list[PodScore]
    prompts: list[list[int]] | UnsetType = UNSET
    blocks: list[PodBlocks] | UnsetType = UNSET
    unscored: str | UnsetType = UNSET
    tied: list[str] | UnsetType = UNSET


def scores_of(
    lookup: Lookup, costs: Costs, usable: Container[Target], *, explain: bool = False
) -> Scores:
    """The best usable pod first, and then every other one that has a hit, by cost."""
    best, targets, hits, pods = costs.best(usable), costs.targets, lookup.hits, []
    places = [place for place in costs.ranked(only_hits=True) if place != best]
    for place in places if best is None else [best, *places]:
        target = targets[place]
        hit = hits.get(target.cache, NO_HIT)
        score = hit.score if hit.score.is_integer() else round(hit.score, 6)
        pods.append(PodScore(target.name, target.dp_rank, hit.hit_tokens, hit.by_medium, score))
        if explain:
            cache = target.cache if lookup.prompts else None
            pods[-1].cost = costs.terms(place).rounded()
            pods[-1].ended_by_group = cache and cache.group_that_ends_hit(lookup.prompts[0])
    scores = Scores(None if best is None else pods[0].pod, lookup.prompt_tokens, pods)
    if explain:
        scores.prompts = [list(prompt.tokens) for prompt in lookup.prompts]
        scores.tied = [] if best is None else _tied_with(best, costs, usable)
    return scores


def _tied_with(best: int, costs: Costs, usable: Container[Target]) -> list[str]:
    """The other usable pods that cost as little as the best one."""
    least, targets = sum(costs.terms(best)), costs.targets
    equal = (each for place, each in enumerate(targets) if sum(costs.terms(place)) == least)
    return sorted({each.name for each in equal if each in usable} - {targets[best].name})


def blocks_by_pod(
    indexer: Indexer, lookup: Lookup, targets: Sequence[Target], first: str | None = None
) -> list[PodBlocks]:
    """What each pod has of the first prompt: the pod `first`, and then the longest hits."""
    ranked = sorted(targets, key=lambda each: (each.name != first, -lookup.hit_tokens(each)))
    caches = [each.cache for each in ranked if each.cache and lookup.prompts]
    return [_blocks_on(cache, indexer, lookup) for cache in caches[:MAX_MAPPED]]


def blocks_of_request(
    indexer: Indexer, prompt: Prompt, targets: Sequence[Target], pod: str | None, now: float
) -> RequestBlocks:
    """What each pod has of the prompt of a request that went to `pod`."""
    (lookup := Lookup([prompt])).update(indexer.lookup, targets)
    return RequestBlocks(now, len(prompt.tokens), blocks_by_pod(indexer, lookup, targets, pod))


def _blocks_on(cache: PodCache, indexer: Indexer, lookup: Lookup) -> PodBlocks:
    prompt = lookup.prompts[0]
    if len(lookup.prompts) > 1:  # whose hits are summed
        hits = indexer.lookup(cache.model, prompt)
        by_medium = next((each.by_medium for each in hits if each.pod is cache), {})
    else:
        by_medium = lookup.hits.get(cache, NO_HIT).by_medium
    ended_by, held = cache.group_that_ends_hit(prompt), indexer.blocks_of(cache, prompt)
    windows = {group.idx: group.window for group in cache.groups if group.is_windowed}
    return PodBlocks(
        cache.name,
        cache.dp_rank,
        lookup.hits.get(cache, NO_HIT).hit_tokens,
        ended_by,
        [each._asdict() | {"window": windows.get(each.group_idx)} for each in held],
        hit_end.explain(cache, by_medium, ended_by, held),
    )
