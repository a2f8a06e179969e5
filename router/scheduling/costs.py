"""What a request would cost on each target. cext/cost/costs.pyx does the arithmetic."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...cext.cost.costs import Costs, by_cache, models_of, with_tier
from ...cext.cost.prefixes import Branches, Prefixes
from ...config import MediumWeights
from ...indexer import Hit, PodCache, Prompt
from . import constants
from .affinity import Affinity, hashed_target
from .loading import Source, TimedHit, pull_sources, source_for, timed_hit
from .target import Target

FindHits = Callable[[str, Prompt], Sequence[Hit]]  # by base model


class Cost(NamedTuple):
    backlog: float = 0  # prefill that is ahead of this request
    prefill: float = 0  # its own, with the loading of its hit
    recompute: float = 0  # for a second copy of what is cached; negative for a hot prefix
    sharing: float = 0  # with the requests that run there
    memory: float = 0  # the wait for room, if they leave too little free

    def rounded(self) -> dict[str, int]:
        return dict(zip(self._fields, map(round, self), strict=True))


@dataclass(eq=False, slots=True)
class Candidate:
    """What one target has cached of a request, and what serving it there would cost."""

    target: Target
    hit_tokens: int
    cost: Cost


class _HitSum(NamedTuple):
    """One pod's hits for several prompts."""

    hit_tokens: int
    by_medium: dict[str, int]
    score: float
    in_pool: int = 0


NO_HIT = _HitSum(0, {}, 0.0)


class Lookup:
    """A request's prompts, and the hits that the index last gave for them."""

    may_pull: bool = False  # the request will name a source to its pod

    def __init__(
        self, prompts: Sequence[Prompt], guessed_tokens: int = 0, conversation: bytes | None = None
    ) -> None:
        self.prompts = prompts
        self.prompt_tokens = sum([len(prompt.tokens) for prompt in prompts]) or guessed_tokens
        self.conversation = conversation
        self.prefixes = Prefixes(prompts[0] if prompts else Prompt(()))
        self.hits: dict[PodCache | None, Hit | _HitSum] = {}
        self.longest_hit = 0
        self.timed: dict[Target, TimedHit] = {}  # these take the place of some of `hits`
        self._sources: dict[str, Source] = {}

    def update(self, find_hits: FindHits, targets: Sequence[Target]) -> None:
        found: list[Hit] = []
        for model in models_of(targets):
            for prompt in self.prompts:
                found += find_hits(model, prompt)
        self.hits, self.longest_hit = by_cache(found, _sum)
        self.timed, self._sources = {}, {}

    def time_loads(self, targets: Sequence[Target], weights: MediumWeights) -> None:
        """After `update`, work out what each target would take from its tier, and how soon."""
        if not (self.longest_hit and (tiered := with_tier(targets))):
            return
        hits = [self.hits.get(target.cache, NO_HIT) for target in tiered]
        if self.may_pull:
            self._sources = pull_sources(tiered, [hit.in_pool for hit in hits])
        for target, hit in zip(tiered, hits, strict=True):
            by_medium = hit.by_medium
            source = source_for(target, self._sources, by_medium)
            is_loaded = source or hit.hit_tokens > by_medium.get("GPU", 0)
            if is_loaded and (timed := timed_hit(target, by_medium, source, weights)):
                self.timed[target] = timed

    def pull_from(self, target: Target) -> str | None:
        """The tier to name to that target. Its own tier decides, and so can measure a new link."""
        if not self._sources:
            return None
        source = source_for(target, self._sources, self.hits.get(target.cache, NO_HIT).by_medium)
        return source and source.address

    def hit_tokens(self, target: Target) -> int:
        return (self.timed.get(target) or self.hits.get(target.cache, NO_HIT)).hit_tokens

    def gpu_hit_tokens(self, target: Target) -> int:
        return self.hits.get(target.cache, NO_HIT).by_medium.get("GPU", 0)

    def candidate(self, costs: Costs, place: int) -> Candidate:
        target = costs.targets[place]
        return Candidate(target, self.hit_tokens(target), Cost._make(costs.terms(place)))


class CostModel:
    """Computes costs, with what it remembers of recent requests."""

    def __init__(self) -> None:
        self.unfinished: dict[int, int] = {}  # requests, queued ones too, by prefix
        self.weights = MediumWeights()
        self._branches = Branches(constants.RECENT_PROMPTS)
        self._affinity = Affinity()
        self._typical_tokens = constants.FIRST_TYPICAL_TOKENS

    def note_assignment(self, lookup: Lookup, target: Target) -> None:
        if lookup.conversation and lookup.prompts:
            self._affinity.remember(lookup.conversation, target)
        self._branches.add(lookup.prefixes, lookup.longest_hit, lookup.prompt_tokens)
        excess = lookup.prompt_tokens - self._typical_tokens
        self._typical_tokens += (1 - constants.TYPICAL_MEMORY) * excess

    def costs(self, lookup: Lookup, targets: Sequence[Target], now: float) -> Costs:
        """Return every term but `memory`."""
        lookup.time_loads(targets, self.weights)
        costs = Costs(targets, lookup.prefixes, lookup.hits, lookup.timed)
        if sticky := self._sticky_target(lookup, costs):
            costs.assume_cached(sticky, constants.AFFINITY_SHARE * lookup.prompt_tokens)
        hot, discount = self._hot_prefix(lookup, costs, now)
        length = max(lookup.prompt_tokens, 1)
        costs.compute(constants, length, hot, discount, self._typical_tokens, now)
        return costs

    def _sticky_target(self, lookup: Lookup, costs: Costs) -> Target | None:
        """The target that is taken to have the conversation, where the index cannot tell."""
        name, targets = lookup.conversation, costs.targets
        if name is None or not targets:
            return None
        if not lookup.prompts:
            return self._affinity.recall(name, targets) or hashed_target(name, targets)
        sticky = hashed_target(name, targets) if costs.lacks_events else None
        return sticky if sticky and sticky.cache is None else None

    def _hot_prefix(self, lookup: Lookup, costs: Costs, now: float) -> tuple[float, float]:
        """How much of the prompt is worth copying to another pod, and at what discount."""
        hit = lookup.longest_hit
        branches = self._branches.count(lookup.prefixes, hit)
        paid_for = branches // constants.BRANCHES_PER_COPY
        if paid_for and paid_for >= costs.count_caching(hit):
            return hit, constants.PAID_DISCOUNT
        is_short = lookup.prompt_tokens <= constants.SHORT_PROMPT
        may_move = is_short and branches >= constants.MIN_BRANCHES
        if may_move and costs.turnover_gap(hit, now) > constants.TURNOVER_GAP:
            return hit, constants.PAID_DISCOUNT
        shared = lookup.prefixes.shared(self.unfinished, constants.HOT_REQUESTS + 1)
        return shared, constants.COPY_DISCOUNT


def _sum(one: Hit | _HitSum, other: Hit) -> _HitSum:
    by_medium = dict(Counter(one.by_medium) + Counter(other.by_medium))
    return _HitSum(one.hit_tokens + other.hit_tokens, by_medium, one.score + other.score)
