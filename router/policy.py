"""Which pod gets a request: the one of least cost. No I/O and no clock.

Costs are in tokens of prefill. A cached token is free in proportion to its medium's weight.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..indexer import PodCache, PrefixIndex, Prompt

RECOMPUTE_WEIGHT = 8.0  # a recomputed prefix also takes cache space, and delays later requests
SHARING_WEIGHT = 0.05  # what a token in a pod's batch costs the other requests there
HOT_REQUESTS = 8  # a prefix with this many requests in flight is worth a copy on another pod
HOT_COPY_DISCOUNT = 0.5  # of the prefill that makes such a copy
PREFIX_STEP = 16  # tokens; the shortest prefix that requests are counted on


@dataclass(eq=False)
class Target:
    """Somewhere a request can go: a pod, or one of its data-parallel ranks."""

    name: str
    dp_rank: int
    model: str
    cache: PodCache | None = None
    in_flight: int = 0
    context_tokens: int = 0  # in the prompts of those requests
    backlog_tokens: int = 0  # that it has yet to prefill for them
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

    prompts: Sequence[Prompt]
    prompt_tokens: int
    offers: list[Offer]  # cheapest first; ties by name


@dataclass
class Booking:
    quote: Quote
    target: Target
    backlog_tokens: int
    prefixes: list[int]


class Policy:
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._requests_on: Counter[int] = Counter()  # in flight, by prefix
        self._bookings = itertools.count()

    def quote(
        self, targets: Iterable[Target], prompts: Sequence[Prompt], guessed_tokens: int = 0
    ) -> Quote:
        """Price a request. With no prompts, it is of `guessed_tokens` and cached nowhere."""
        offers = self._match(targets, prompts)
        length = sum(len(prompt.tokens) for prompt in prompts) or guessed_tokens
        best = max((offer.score for offer in offers), default=0.0)
        hot = self._hot_tokens(prompts)
        for offer in offers:
            offer.cost = _cost(offer.target, max(length, 1), offer.score, best, hot)
        offers.sort(key=lambda offer: (sum(offer.cost), offer.target.name, offer.target.dp_rank))
        return Quote(prompts, length, offers)

    def book(self, quote: Quote) -> tuple[Offer, Booking]:
        """Take the cheapest offer, rotating among ties, and count its load until `finish`."""
        offer = min(quote.offers, key=lambda offer: (sum(offer.cost), offer.target.last_booking))
        target, prefixes = offer.target, [key for _, key in _prefixes(quote.prompts)]
        booking = Booking(quote, target, round(offer.cost.prefill), prefixes)
        target.last_booking = next(self._bookings)
        target.in_flight += 1
        target.context_tokens += quote.prompt_tokens
        target.backlog_tokens += booking.backlog_tokens
        self._requests_on.update(prefixes)
        return offer, booking

    def recheck(self, booking: Booking) -> None:
        """An unstreamed reply does not show how far prefill has got, but the pod's events do."""
        (offer,) = self._match([booking.target], booking.quote.prompts)
        _lower_backlog(booking, round(booking.quote.prompt_tokens - offer.score))

    def first_byte(self, booking: Booking) -> None:
        _lower_backlog(booking, 0)

    def finish(self, booking: Booking) -> None:
        _lower_backlog(booking, 0)
        booking.target.in_flight -= 1
        booking.target.context_tokens -= booking.quote.prompt_tokens
        for key in booking.prefixes:
            self._requests_on[key] -= 1
            if not self._requests_on[key]:
                del self._requests_on[key]

    def _hot_tokens(self, prompts: Sequence[Prompt]) -> int:
        """How much of the prompt's start it shares with many requests in flight."""
        hot = 0
        for length, key in _prefixes(prompts):
            if self._requests_on[key] < HOT_REQUESTS:
                break
            hot = length
        return hot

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


def _cost(target: Target, length: int, cached: float, best_cached: float, hot: int) -> Cost:
    prefill = length - cached
    wasted, copied = max(0, best_cached - max(cached, hot)), max(0, hot - cached)
    return Cost(
        backlog=target.backlog_tokens,
        prefill=prefill,
        recompute=RECOMPUTE_WEIGHT * wasted - HOT_COPY_DISCOUNT * copied,
        sharing=SHARING_WEIGHT * (prefill * target.in_flight + target.context_tokens),
    )


def _lower_backlog(booking: Booking, tokens: int) -> None:
    done = max(0, booking.backlog_tokens - tokens)
    booking.backlog_tokens -= done
    booking.target.backlog_tokens -= done


def _prefixes(prompts: Sequence[Prompt]) -> Iterator[tuple[int, int]]:
    """Lengths up to 3% apart, each with a key. A sample of the tokens is enough to count by."""
    for tokens, lora_name, cache_salt, _ in prompts[:1]:
        length, key = PREFIX_STEP, hash((lora_name, cache_salt))
        while length < len(tokens):
            key = hash((key, *tokens[length - PREFIX_STEP : length]))
            yield length, key
            length += max(PREFIX_STEP, length // 32)
