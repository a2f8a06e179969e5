"""What a request would cost on each target, in units of prefill work. No I/O and no clock.

A cached token is free in proportion to its medium's weight. docs/routing.md explains each term.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..indexer import Hit, PodCache, PrefixIndex, Prompt
from .prefixes import Forks, Prefixes
from .target import Target, work

RECOMPUTE_WEIGHT = 6.0  # a recomputed prefix also takes cache space, and delays later requests
LEAST_LOSS = 0.08  # of the hit: a chat with little history of its own still stays where it is
STALL_WEIGHT = 0.05  # what a prefill costs each request that it stalls
DECODE_WEIGHT = 0.04  # what a token of context costs the others in its batch
MEMORY_WEIGHT = 1.0  # a token that does not fit waits for some reply to end
HOT_REQUESTS = 8  # a prefix with this many other unfinished requests is worth a copy
COPY_DISCOUNT = 0.5  # of the prefill that makes such a copy
FORKS_PER_COPY = 8  # so many new conversations on a prefix pay for a copy in full
PAID_DISCOUNT = 1.01  # just over all, so that among idle pods the copy is made
HOME_SHARE = 0.5  # of a prompt with no tokens, taken as cached at its conversation's home
TYPICAL_MEMORY = 0.99  # the weight that past prompts keep in the typical length
SHORTLIST = 16  # a large fleet is priced on this many best hits, and this many others


class Cost(NamedTuple):
    backlog: float = 0  # prefill that is ahead of this request
    prefill: float = 0  # its own
    recompute: float = 0  # of what another pod has cached; negative for copying a hot prefix
    sharing: float = 0  # with the requests that run there
    memory: float = 0  # that it needs beyond what they leave free


@dataclass(eq=False)
class Offer:
    """What one target has cached of a request, and what serving it there would cost."""

    target: Target
    hit_tokens: int = 0
    by_medium: Counter[str] = field(default_factory=Counter)
    score: float = 0.0
    cost: Cost = field(default_factory=Cost)


class Demand:
    """A request's prompts, and what the index last said of them."""

    def __init__(
        self, prompts: Sequence[Prompt], guessed_tokens: int = 0, conversation: bytes | None = None
    ) -> None:
        self.prompts = prompts
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts) or guessed_tokens
        self.conversation = None if prompts else conversation
        self.prefixes = Prefixes(prompts[0] if prompts else Prompt(()))
        self.hits: list[Hit] = []
        self.scores: dict[PodCache | None, float] = {}
        self.longest_hit = 0

    def look_up(self, index: PrefixIndex, targets: Sequence[Target]) -> None:
        models = {target.model for target in targets}
        self.hits = [hit for m in models for p in self.prompts for hit in index.score(m, p)]
        self.longest_hit = max([hit.hit_tokens for hit in self.hits], default=0)
        self.scores = {}
        for hit in self.hits:
            self.scores[hit.pod] = self.scores.get(hit.pod, 0.0) + hit.score

    def offers(self, costs: dict[Target, Cost]) -> list[Offer]:
        offers = [Offer(target, cost=cost) for target, cost in costs.items()]
        by_cache = {offer.target.cache: offer for offer in offers}
        for hit in self.hits:
            if offer := by_cache.get(hit.pod):
                offer.hit_tokens += hit.hit_tokens
                offer.by_medium.update(hit.by_medium)
                offer.score += hit.score
        return offers


class Pricer:
    def __init__(self) -> None:
        self.unfinished: Counter[int] = Counter()  # requests, held ones too, by prefix
        self._forks = Forks()
        self._typical_tokens = 1000.0  # stands for the prompt of a request from elsewhere

    def note_booking(self, demand: Demand) -> None:
        self._forks.add(demand.prefixes, demand.longest_hit, demand.prompt_tokens)
        self._typical_tokens += (1 - TYPICAL_MEMORY) * (demand.prompt_tokens - self._typical_tokens)

    def costs(self, demand: Demand, targets: Sequence[Target], now: float) -> dict[Target, Cost]:
        cached = _cached(demand, targets)
        length = max(demand.prompt_tokens, 1)
        most = max(cached.values(), default=0.0)
        least = work(most, length)
        hot, discount = self._hot(demand, cached)
        beyond_hot = work(hot, length)
        costs = {}
        for target, tokens in cached.items():
            backlog, requests, context = target.load(now, self._typical_tokens)
            prefill = work(tokens, length)
            own = min(prefill, beyond_hot)
            copying = discount * (prefill - own)
            lost = max(0.0, own - least)
            if lost and tokens >= hot:
                lost = max(lost, LEAST_LOSS * most)
            recompute = RECOMPUTE_WEIGHT * lost - copying
            sharing = STALL_WEIGHT * (prefill - copying) * requests + DECODE_WEIGHT * context
            memory = MEMORY_WEIGHT * max(0.0, length - tokens - target.free_tokens(now))
            costs[target] = Cost(backlog, prefill, recompute, sharing, memory)
        return costs

    def _hot(self, demand: Demand, cached: dict[Target, float]) -> tuple[float, float]:
        """How much of the prompt is worth copying to another pod, and at what discount."""
        hit = demand.longest_hit
        paid_for = self._forks.count(demand.prefixes, hit) // FORKS_PER_COPY
        if paid_for and paid_for >= sum(2 * tokens > hit for tokens in cached.values()):
            return hit, PAID_DISCOUNT
        return demand.prefixes.shared(self.unfinished, HOT_REQUESTS + 1), COPY_DISCOUNT


def _cached(demand: Demand, targets: Sequence[Target]) -> dict[Target, float]:
    """The weighted hit, or what requests in flight there are about to cache if that is more."""
    if demand.conversation is not None:
        home = _home(demand.conversation, targets)
        return dict.fromkeys(targets, 0.0) | {home: HOME_SHARE * demand.prompt_tokens}
    shared, score = demand.prefixes.shared, demand.scores.get
    return {t: shared(t.prefixes, 1, score(t.cache, 0.0)) for t in targets}


def shortlist(demand: Demand, targets: list[Target], turn: int) -> list[Target]:
    """Of a large fleet: those with most of the prompt, and some others that change each `turn`."""
    if len(targets) <= 2 * SHORTLIST or demand.conversation is not None:
        return targets
    first = turn * SHORTLIST % len(targets)
    targets = targets[first:] + targets[:first]
    holders = sorted(targets, key=lambda t: demand.scores.get(t.cache, 0), reverse=True)
    next_key = demand.prefixes.key_after(demand.longest_hit)
    computing = [target for target in targets if next_key in target.prefixes]
    return holders[:SHORTLIST] + computing[:SHORTLIST] + targets[:SHORTLIST]


def _home(conversation: bytes, targets: Sequence[Target]) -> Target:
    """Rendezvous hashing: every process agrees, and a lost pod moves only its own chats."""

    def draw(target: Target) -> bytes:
        name = ascii((target.name, target.dp_rank)).encode()
        return hashlib.blake2b(conversation + name).digest()

    return max(targets, key=draw)
