"""The reply to a score request, shared by the REST API and by replay."""

from collections.abc import Callable, Sequence
from typing import Any

from ...indexer import PrefixIndex, Prompt
from ..scheduling.costs import NO_HIT, Cost
from ..scheduling.scheduler import Scores, Target

MAX_MAPPED = 64  # pods in `blocks`; each takes a pass over the prompt for every group


def score_reply(
    quote: Scores,
    is_usable: Callable[[Target], bool] = lambda _: True,
    explain: Sequence[Prompt] | None = None,
) -> dict[str, Any]:
    """The best usable pod first, then every other one with a hit. `explain` is the prompts."""
    demand, prices = quote
    best, places, pods = prices.listing(demand.hits, is_usable)
    reply = {
        "best": None if best is None else pods[0]["pod"],
        "prompt_tokens": demand.prompt_tokens,
        "pods": pods,
    }
    if explain is None:
        return reply
    for entry, place in zip(pods, places, strict=True):
        entry["cost"] = Cost._make(prices.terms(place)).describe()
        cache = prices.targets[place].cache if explain else None
        entry["ended_by_group"] = cache.group_that_ends_hit(explain[0]) if cache else None
    return reply | {"prompts": [list(prompt.tokens) for prompt in explain]}


def blocks_reply(index: PrefixIndex, quote: Scores) -> list[dict[str, Any]]:
    """What each pod has of the first prompt, group by group. The longest hits come first."""
    prompts, hits = quote.demand.prompts, quote.demand.hits
    caches = [target.cache for target in quote.prices.targets if target.cache and prompts]
    caches.sort(key=lambda cache: -hits.get(cache, NO_HIT).hit_tokens)
    return [
        {
            "pod": cache.name,
            "dp_rank": cache.dp_rank,
            "hit_tokens": hits.get(cache, NO_HIT).hit_tokens,
            "ended_by_group": cache.group_that_ends_hit(prompts[0]),
            "groups": [held._asdict() for held in index.held(cache, prompts[0])],
        }
        for cache in caches[:MAX_MAPPED]
    ]
