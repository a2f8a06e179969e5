"""A request's demand, and which of its prefixes are worth copying. No I/O and no clock."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...cext.cost.costs import Costs, by_cache, models_of
from ...cext.cost.prefixes import Forks, Prefixes
from ...cext.cost.target import Target
from ...indexer import Hit, PodCache, PrefixIndex, Prompt
from .affinity import Affinity, hashed_target

HOT_REQUESTS = 8  # a prefix with this many other unfinished requests is worth a copy
COPY_DISCOUNT = 0.5  # of the prefill that makes such a copy
FORKS_PER_COPY = 8  # so many new conversations on a prefix pay for a copy in full
PAID_DISCOUNT = 1.01  # just over all, so that among idle pods the copy is made
HOME_SHARE = 0.5  # of a prompt, taken as cached at its conversation's home
TYPICAL_MEMORY = 0.99  # the weight that past prompts keep in the typical length


class Cost(NamedTuple):
    backlog: float = 0  # prefill that is ahead of this request
    prefill: float = 0  # its own
    recompute: float = 0  # of what another pod has cached; negative for copying a hot prefix
    sharing: float = 0  # with the requests that run there
    memory: float = 0  # that it needs beyond what they leave free

    def describe(self) -> dict[str, int]:
        return dict(zip(self._fields, map(round, self), strict=True))


@dataclass(eq=False, slots=True)
class Candidate:
    """What one target has cached of a request, and what serving it there would cost."""

    target: Target
    hit_tokens: int
    by_medium: dict[str, int]
    score: float
    cost: Cost


class _Sum(NamedTuple):
    """One pod's hits for several prompts."""

    hit_tokens: int
    by_medium: dict[str, int]
    score: float


NO_HIT = _Sum(0, {}, 0.0)


class Lookup:
    """A request's prompts, and what the index last said of them."""

    def __init__(
        self, prompts: Sequence[Prompt], guessed_tokens: int = 0, conversation: bytes | None = None
    ) -> None:
        self.prompts = prompts
        self.prompt_tokens = sum([len(prompt.tokens) for prompt in prompts]) or guessed_tokens
        self.conversation = conversation
        self.prefixes = Prefixes(prompts[0] if prompts else Prompt(()))
        self.hits: dict[PodCache | None, Hit | _Sum] = {}
        self.longest_hit = 0

    def look_up(self, index: PrefixIndex, targets: Sequence[Target]) -> None:
        found = []
        for model in models_of(targets):
            for prompt in self.prompts:
                found += index.score(model, prompt)
        self.hits, self.longest_hit = by_cache(found, _sum)

    def offer_at(self, prices: Costs, place: int) -> Candidate:
        target, cost = prices.targets[place], Cost._make(prices.terms(place))
        hit = self.hits.get(target.cache, NO_HIT)
        return Candidate(target, hit.hit_tokens, hit.by_medium, hit.score, cost)


class CostModel:
    def __init__(self) -> None:
        self.unfinished: dict[int, int] = {}  # requests, held ones too, by prefix
        self._forks = Forks()
        self._affinity = Affinity()
        self._typical_tokens = 1000.0  # stands for the prompt of a request from elsewhere

    def note_booking(self, demand: Lookup, target: Target) -> None:
        if demand.conversation and demand.prompts:
            self._affinity.remember(demand.conversation, target)
        self._forks.add(demand.prefixes, demand.longest_hit, demand.prompt_tokens)
        self._typical_tokens += (1 - TYPICAL_MEMORY) * (demand.prompt_tokens - self._typical_tokens)

    def prices(self, demand: Lookup, targets: Sequence[Target], now: float) -> Costs:
        prices = Costs(targets, demand.prefixes, demand.hits)
        if home := self._home(demand, prices):
            prices.assume_cached(home, HOME_SHARE * demand.prompt_tokens)
        hot, discount = self._hot(demand, prices)
        prices.settle(max(demand.prompt_tokens, 1), hot, discount, self._typical_tokens, now)
        return prices

    def _home(self, demand: Lookup, prices: Costs) -> Target | None:
        """The target that is taken to have the conversation, where the index cannot tell."""
        name, targets = demand.conversation, prices.targets
        if name is None or not targets:
            return None
        if not demand.prompts:
            return self._affinity.recall(name, targets) or hashed_target(name, targets)
        home = hashed_target(name, targets) if prices.lacks_events else None
        return home if home and home.cache is None else None

    def _hot(self, demand: Lookup, prices: Costs) -> tuple[float, float]:
        """How much of the prompt is worth copying to another pod, and at what discount."""
        hit = demand.longest_hit
        paid_for = self._forks.count(demand.prefixes, hit) // FORKS_PER_COPY
        if paid_for and paid_for >= prices.count_holders(hit):
            return hit, PAID_DISCOUNT
        return demand.prefixes.shared(self.unfinished, HOT_REQUESTS + 1), COPY_DISCOUNT


def _sum(one: Hit | _Sum, other: Hit) -> _Sum:
    by_medium = dict(Counter(one.by_medium) + Counter(other.by_medium))
    return _Sum(one.hit_tokens + other.hit_tokens, by_medium, one.score + other.score)
