"""Which pod gets a request, and when. No I/O and no clock; docs/routing.md has the reasons.

A request goes to the target of least cost. While that target is busy with prefill the request is
held, so that a shorter one can pass it and the choice can still change. Every submitted ticket is
held, booked or released with no offer, and `finish` undoes whichever it is.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from ..indexer import Hit, PodCache, PrefixIndex, Prompt
from .prefixes import Prefixes, first_prefixes, home_of
from .target import Load, Prefill, Target, work

__all__ = ["Cost", "Load", "Offer", "Policy", "QueueFull", "Quote", "Target", "Ticket"]

MAX_HOLD_S = 10.0
MAX_HELD = 1024
TICK_S = 0.05  # between calls of `dispatch`, while anything is held

RECOMPUTE_WEIGHT = 8.0  # a recomputed prefix also takes cache space, and delays later requests
SHARING_WEIGHT = 0.05  # what a token in a pod's batch costs the other requests there
HOT_REQUESTS = 8  # a prefix with this many unfinished requests is worth a copy on another pod
COPY_DISCOUNT = 0.5  # of the prefill that makes such a copy
HOME_SHARE = 0.5  # of a prompt with no tokens, taken as cached at its conversation's home
STEP_WORK = 8192  # what an engine prefills in one step; within it, order makes no difference
AGEING = 0.1  # seconds of prefill that a held request is forgiven for each second it waits
REPRICED = 32  # held requests that one dispatch prices anew, so that its cost is bounded
HITS_LIFE_S = 0.25  # for which a held request's lookup is reused
TYPICAL_MEMORY = 0.99  # the weight that past prompts keep in the typical length


class QueueFull(Exception):
    """The request would have to be held, and too many are."""


class Cost(NamedTuple):
    backlog: float = 0  # prefill that is ahead of this request
    prefill: float = 0  # its own
    recompute: float = 0  # of what another pod has cached; negative for copying a hot prefix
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


class Ticket:
    """One request, from `submit` to `finish`. A lower `priority` goes first."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        targets: Callable[[], Iterable[Target]],
        guessed_tokens: int = 0,
        conversation: bytes | None = None,
        priority: int = 0,
        streams: bool = False,
        may_wait: bool = True,
    ) -> None:
        self.prompts = prompts
        self.targets = targets
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts) or guessed_tokens
        self.conversation = None if prompts else conversation
        self.priority = priority
        self.streams = streams
        self.may_wait = may_wait
        self.offer: Offer | None = None
        self._prefixes: Prefixes = first_prefixes(prompts)
        self._hits: dict[PodCache | None, list[Hit]] = {}
        self._looked_up = -math.inf
        self._arrived = 0.0
        self._rank = (priority, 0.0)
        self._plan: tuple[Target, float] | None = None  # while held: where, and with what work
        self._prefill: Prefill | None = None

    @property
    def is_prefilling(self) -> bool:
        return self._prefill is not None


class Policy:
    def __init__(
        self, index: PrefixIndex, *, max_hold_s: float = MAX_HOLD_S, max_held: int = MAX_HELD
    ) -> None:
        self.held: dict[Ticket, None] = {}
        self._index = index
        self._max_hold_s = max_hold_s
        self._max_held = max_held
        self._open: set[Ticket] = set()
        self._unfinished: Counter[int] = Counter()  # the open tickets, by prefix
        self._typical_tokens = 1000.0
        self._bookings = itertools.count()

    def quote(
        self, targets: Iterable[Target], prompts: Sequence[Prompt], now: float = 0.0
    ) -> Quote:
        """Price a request, and book nothing."""
        listed = list(targets)
        ticket = Ticket(prompts, lambda: listed)
        self._look_up(ticket, listed, now)
        offers = [_offer(ticket, *priced) for priced in self._costs(ticket, listed, now).items()]
        offers.sort(key=lambda offer: (sum(offer.cost), offer.target.name, offer.target.dp_rank))
        return Quote(prompts, ticket.prompt_tokens, offers)

    def submit(self, ticket: Ticket, now: float) -> list[Ticket]:
        """The tickets that are released, this one among them unless it is held."""
        ticket._arrived = now
        ticket._prefixes.add_to(self._unfinished)
        self._open.add(ticket)
        if self._try(ticket, {}, now, queues=bool(self.held)):
            return [ticket]
        self.held[ticket] = None
        released = self.dispatch(now) if len(self.held) > 1 else []
        if len(self.held) > self._max_held:
            self.finish(ticket, now)
            raise QueueFull
        return released

    def dispatch(self, now: float) -> list[Ticket]:
        """Release what can go: booked, or with no offer if it has no targets left."""
        planned: dict[Target, float] = {}  # work that is held for each target, ahead in the order
        released: list[Ticket] = []
        for place, ticket in enumerate(sorted(self.held, key=attrgetter("_rank"))):
            due = place - len(released) < REPRICED or self._may_go(ticket, planned, now)
            if due and self._try(ticket, planned, now):
                del self.held[ticket]
                released.append(ticket)
            elif ticket._plan:
                target, work = ticket._plan
                planned[target] = planned.get(target, 0.0) + work
        return released

    def first_token(self, ticket: Ticket, now: float) -> None:
        _advance(ticket, 0.0, now, timed=ticket.streams)

    def recheck(self, ticket: Ticket, now: float) -> None:
        """An unstreamed reply does not show how far prefill has got, but the pod's events do."""
        if not (ticket._prefill and ticket.offer and ticket.offer.target.cache) or ticket.streams:
            return
        target, cache = ticket.offer.target, ticket.offer.target.cache
        self._look_up(ticket, [target], now)
        cached = sum(hit.hit_tokens for hit in ticket._hits.get(cache, ()))
        unannounced = cache.block_size * len(ticket.prompts)  # each prompt's last block
        done = ticket.prompts and ticket.prompt_tokens - cached <= unannounced
        left = 0.0 if done else work(cached, ticket.prompt_tokens)
        progressed = cached > ticket.offer.hit_tokens
        if done or (progressed and left < ticket._prefill.work):
            _advance(ticket, left, now, timed=progressed)

    def finish(self, ticket: Ticket, now: float) -> None:
        if ticket not in self._open:
            return
        self._open.remove(ticket)
        self.held.pop(ticket, None)
        ticket._prefixes.remove_from(self._unfinished)
        if ticket.offer:
            _advance(ticket, 0.0, now, timed=False)
            ticket._prefixes.remove_from(ticket.offer.target.prefixes)
            ticket.offer.target.end(ticket.prompt_tokens)

    def observe(self, target: Target, load: Load, now: float) -> None:
        target.observe(load, now)

    def _must_go(self, ticket: Ticket, now: float) -> bool:
        return not ticket.may_wait or now - ticket._arrived >= self._max_hold_s

    def _may_go(self, ticket: Ticket, planned: Mapping[Target, float], now: float) -> bool:
        """Going by its last pricing."""
        if ticket._plan is None or self._must_go(ticket, now):
            return True
        target, work = ticket._plan
        if target in planned:
            return False
        backlog = target.backlog(now)
        return not backlog or backlog + work <= STEP_WORK

    def _try(
        self, ticket: Ticket, planned: Mapping[Target, float], now: float, *, queues: bool = False
    ) -> bool:
        """Plan the ticket on its cheapest target, and book it there if it may go."""
        targets = list(ticket.targets())
        if not targets:
            return True
        if now - ticket._looked_up >= HITS_LIFE_S:
            self._look_up(ticket, targets, now)
        costs = self._costs(ticket, targets, now)
        must_go = self._must_go(ticket, now)
        ahead = {} if must_go else planned
        target = min(costs, key=lambda t: (sum(costs[t]) + ahead.get(t, 0.0), t.last_booking))
        ticket._plan = target, costs[target].prefill
        least_s = min(cost.prefill for cost in costs.values()) / target.speed
        ticket._rank = ticket.priority, least_s + AGEING * ticket._arrived
        if not must_go and (queues or not self._may_go(ticket, planned, now)):
            return False
        if ticket._looked_up < now:
            self._look_up(ticket, targets, now)
            return self._try(ticket, planned, now)
        self._book(ticket, _offer(ticket, target, costs[target]), now)
        return True

    def _book(self, ticket: Ticket, offer: Offer, now: float) -> None:
        target, tokens = offer.target, ticket.prompt_tokens
        ticket.offer = offer
        ticket._prefill = target.start(tokens, offer.cost.prefill, now)
        ticket._prefixes.add_to(target.prefixes)
        target.last_booking = next(self._bookings)
        self._typical_tokens += (1 - TYPICAL_MEMORY) * (tokens - self._typical_tokens)

    def _look_up(self, ticket: Ticket, targets: Sequence[Target], now: float) -> None:
        ticket._hits, ticket._looked_up = {}, now
        for model in {target.model for target in targets}:
            for prompt in ticket.prompts:
                for hit in self._index.score(model, prompt):
                    ticket._hits.setdefault(hit.pod, []).append(hit)

    def _costs(self, ticket: Ticket, targets: Sequence[Target], now: float) -> dict[Target, Cost]:
        length = max(ticket.prompt_tokens, 1)
        cached = {target: _cached(ticket, target) for target in targets}
        if ticket.conversation is not None:
            cached[home_of(ticket.conversation, targets)] = HOME_SHARE * length
        least = work(max(cached.values(), default=0.0), length)
        beyond_hot = work(ticket._prefixes.shared(self._unfinished, HOT_REQUESTS), length)
        costs = {}
        for target, tokens in cached.items():
            backlog, requests, context = target.backlog(now), target.in_flight, 0.0
            if target.foreign and now < target.foreign_until:
                backlog += target.foreign_waiting * self._typical_tokens
                requests += target.foreign
                context = target.foreign * self._typical_tokens
            prefill = work(tokens, length)
            own = min(prefill, beyond_hot)
            copying = COPY_DISCOUNT * (prefill - own) * (1 + SHARING_WEIGHT * requests)
            costs[target] = Cost(
                backlog,
                prefill,
                RECOMPUTE_WEIGHT * max(0.0, own - least) - copying,
                SHARING_WEIGHT * (prefill * requests + target.context_tokens + context),
            )
        return costs


def _cached(ticket: Ticket, target: Target) -> float:
    """The weighted hit, or else what requests in flight there are about to cache."""
    score = sum(hit.score for hit in ticket._hits.get(target.cache, ()))
    return max(score, ticket._prefixes.shared(target.prefixes))


def _offer(ticket: Ticket, target: Target, cost: Cost) -> Offer:
    offer = Offer(target, cost=cost)
    for hit in ticket._hits.get(target.cache, ()):
        offer.hit_tokens += hit.hit_tokens
        offer.by_medium.update(hit.by_medium)
        offer.score += hit.score
    return offer


def _advance(ticket: Ticket, left: float, now: float, *, timed: bool) -> None:
    if ticket.offer and ticket._prefill:
        ticket.offer.target.advance(ticket._prefill, left, now, timed=timed)
        if not left:
            ticket._prefill = None
