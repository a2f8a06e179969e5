"""Which pod gets a request: the one of least cost. No I/O and no clock.

Costs are in tokens of prefill. A cached token is free in proportion to its medium's weight.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..indexer import PodCache, PrefixIndex, Prompt

RECOMPUTE_WEIGHT = 8.0  # a recomputed prefix also takes cache space, and delays later requests
SHARING_WEIGHT = 0.05  # what a token in a pod's batch costs the other requests there
HOT_REQUESTS = 8  # a prefix with this many requests in flight is worth a copy on another pod
HOT_COPY_DISCOUNT = 0.5  # of the prefill that makes such a copy


@dataclass(eq=False)
class Target:
    """Somewhere a request can go: a pod, or one of its data-parallel ranks."""

    name: str
    dp_rank: int
    model: str
    cache: PodCache | None = None
    in_flight: int = 0
    context_tokens: int = 0  # in the prompts of those requests
    backlog_tokens: int = 0  # uncached, in the ones with no reply byte yet
    last_booking: int = -1


class Cost(NamedTuple):
    backlog: float = 0  # prefill that is ahead of this request
    prefill: float = 0  # its own
    recompute: float = 0  # of what another pod has cached
    sharing: float = 0  # with the requests that run there


@dataclass(eq=False)
class Offer:
    """What one target has cached of a request, and what serving it there would cost."""

    target: Target
    hit_tokens: int = 0
    by_medium: Counter[str] = field(default_factory=Counter)
    score: float = 0.0
    cost: Cost = field(default_factory=Cost)


@dataclass
class Quote:
    """One request, priced on every target."""

    prompt_tokens: int
    offers: list[Offer]  # cheapest first; ties by name
    prefix: Hashable | None  # stands for the longest prefix that any target has


@dataclass
class Booking:
    target: Target
    context_tokens: int
    backlog_tokens: int
    prefix: Hashable | None


class Policy:
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._requests_on: Counter[Hashable] = Counter()
        self._bookings = itertools.count()

    def quote(
        self, targets: Iterable[Target], prompts: Sequence[Prompt], guessed_tokens: int = 0
    ) -> Quote:
        """Price a request. With no prompts, it is of `guessed_tokens` and cached nowhere."""
        offers = self._match(targets, prompts)
        length = sum(len(prompt.tokens) for prompt in prompts) or guessed_tokens
        best = max((offer.score for offer in offers), default=0.0)
        prefix = _prefix_key(prompts, max((offer.hit_tokens for offer in offers), default=0))
        hot = self._requests_on[prefix] >= HOT_REQUESTS
        for offer in offers:
            offer.cost = _cost(offer.target, max(length, 1), offer.score, best, hot)
        offers.sort(key=lambda offer: (sum(offer.cost), offer.target.name, offer.target.dp_rank))
        return Quote(length, offers, prefix)

    def book(self, quote: Quote) -> tuple[Offer, Booking]:
        """Take the cheapest offer, rotating among ties, and count its load until `finish`."""
        offer = min(quote.offers, key=lambda offer: (sum(offer.cost), offer.target.last_booking))
        target = offer.target
        booking = Booking(target, quote.prompt_tokens, round(offer.cost.prefill), quote.prefix)
        target.last_booking = next(self._bookings)
        target.in_flight += 1
        target.context_tokens += booking.context_tokens
        target.backlog_tokens += booking.backlog_tokens
        if booking.prefix is not None:
            self._requests_on[booking.prefix] += 1
        return offer, booking

    def first_byte(self, booking: Booking) -> None:
        booking.target.backlog_tokens -= booking.backlog_tokens
        booking.backlog_tokens = 0

    def finish(self, booking: Booking) -> None:
        self.first_byte(booking)
        booking.target.in_flight -= 1
        booking.target.context_tokens -= booking.context_tokens
        if booking.prefix is not None:
            self._requests_on[booking.prefix] -= 1
            if not self._requests_on[booking.prefix]:
                del self._requests_on[booking.prefix]

    def _match(self, targets: Iterable[Target], prompts: Sequence[Prompt]) -> list[Offer]:
        offers = [Offer(target) for target in targets]
        by_cache = {offer.target.cache: offer for offer in offers}
        for model in {offer.target.model for offer in offers}:
            for prompt in prompts:
                for hit in self._index.score(model, prompt):
                    if offer := by_cache.get(hit.pod):
                        offer.hit_tokens += hit.hit_tokens
                        offer.by_medium.update(hit.by_medium)
                        offer.score += hit.score
        return offers


def _cost(target: Target, length: int, cached: float, best_cached: float, hot: bool) -> Cost:
    prefill = length - cached
    return Cost(
        backlog=target.backlog_tokens,
        prefill=prefill,
        recompute=(-HOT_COPY_DISCOUNT if hot else RECOMPUTE_WEIGHT) * (best_cached - cached),
        sharing=SHARING_WEIGHT * (prefill * target.in_flight + target.context_tokens),
    )


def _prefix_key(prompts: Sequence[Prompt], length: int) -> Hashable | None:
    """Its length and last tokens tell prefixes apart well enough to count requests on them."""
    if len(prompts) != 1 or not length:
        return None
    tokens, *keys, _ = prompts[0]
    return length, *keys, *tokens[max(0, length - 64) : length]
