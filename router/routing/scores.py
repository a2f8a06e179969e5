"""The answer to a score request, for the REST API and for replay. docs/api.md has the fields."""

from collections.abc import Container, Sequence

import msgspec
from msgspec import UNSET, UnsetType

from ...cext.cost.costs import Costs
from ...indexer.service.indexer import Indexer
from ..scheduling.costs import NO_HIT, Cost, Lookup
from ..scheduling.target import Target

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


class Scores(msgspec.Struct):
    best: str | None
    prompt_tokens: int
    pods: list[PodScore]
    prompts: list[list[int]] | UnsetType = UNSET
    blocks: list[PodBlocks] | UnsetType = UNSET
    unscored: str | UnsetType = UNSET


def scores_of(
    lookup: Lookup, costs: Costs, usable: Container[Target], *, explain: bool = False
) -> Scores:
    """The best usable pod first, and then every other one that has a hit, by cost."""
    best, targets, hits, pods = costs.best(usable), costs.targets, lookup.hits, []
    places = [place for place in costs.ranked(hits) if place != best]
    for place in places if best is None else [best, *places]:
        target = targets[place]
        hit = hits.get(target.cache, NO_HIT)
        score = hit.score if hit.score.is_integer() else round(hit.score, 6)
        pods.append(PodScore(target.name, target.dp_rank, hit.hit_tokens, hit.by_medium, score))
        if explain:
            cache = target.cache if lookup.prompts else None
            pods[-1].cost = Cost._make(costs.terms(place)).rounded()
            pods[-1].ended_by_group = cache and cache.group_that_ends_hit(lookup.prompts[0])
    prompts = [list(prompt.tokens) for prompt in lookup.prompts] if explain else UNSET
    return Scores(None if best is None else pods[0].pod, lookup.prompt_tokens, pods, prompts)


def blocks_by_pod(indexer: Indexer, lookup: Lookup, targets: Sequence[Target]) -> list[PodBlocks]:
    """What each pod has of the first prompt, group by group. The longest hits come first."""
    indexed = [target for target in targets if target.cache and lookup.prompts]
    return [
        PodBlocks(
            target.name,
            target.dp_rank,
            lookup.hit_tokens(target),
            target.cache.group_that_ends_hit(lookup.prompts[0]),
            [group._asdict() for group in indexer.blocks_of(target.cache, lookup.prompts[0])],
        )
        for target in sorted(indexed, key=lookup.hit_tokens, reverse=True)[:MAX_MAPPED]
    ]
