"""Which pod gets a request, and when. No I/O and no clock; docs/routing.md has the reasons.

A request goes to the target of least cost. While that target is busy with prefill the request is
held, so that a shorter one can pass it and the choice can still change. A submitted ticket is held,
booked, or released with no offer, and `finish` undoes whichever it is.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from ...cext.cost.costs import Costs
from ...cext.cost.target import Prefill, Target, work
from ...config.settings import MAX_HELD, MAX_HOLD_S
from ...indexer import PrefixIndex, Prompt
from .costs import Candidate, Cost, CostModel, Lookup

__all__ = [
    "Candidate",
    "Cost",
    "Load",
    "QueueFull",
    "QueuedRequest",
    "Scheduler",
    "Scores",
    "Target",
]

TICK_S = 0.05  # between calls of `dispatch`, while anything is held
READING_TTL_S = 5.0  # several polls; after that, a reading says nothing

STEP_WORK = 8192  # what an engine prefills in one step; within it, order makes no difference
AGEING = 0.1  # seconds of prefill that a held request is forgiven for each second it waits
REPRICED = 32  # held requests that one dispatch prices anew, so that its cost is bounded
PLAN_TTL_S = 0.1  # after which one of them is priced anew, though its target is still busy
LONG_QUEUE = 32  # held requests; beyond this, an arrival does not set off a dispatch
DEEP_QUEUE = 8  # held requests a target; from here on, full steps matter more than their order


class QueueFull(Exception):
    """The request would have to be held, and too many are."""


class Load(NamedTuple):
    """One reading of a pod's /metrics."""

    requests: int  # running and waiting
    waiting: int
    used_share: float | None = None  # of the KV cache, by running requests
    capacity_tokens: int | None = None
    generated_tokens: float | None = None  # so far
    is_asleep: bool = False


class Scores(NamedTuple):
    """One request, priced on every target."""

    demand: Lookup
    prices: Costs


class QueuedRequest(Lookup):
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
        super().__init__(prompts, guessed_tokens, conversation)
        self.targets = targets
        self.priority = priority
        self.streams = streams
        self.may_wait = may_wait
        self.offer: Candidate | None = None
        self.held_s = 0.0  # its dispatcher keeps this
        self._is_open = False  # from `submit` to `finish`
        self._deadline = self._reprice_at = 0.0
        self._rank = (priority, 0.0)
        self._plan: tuple[Target, float] | None = None  # while held: where, and with what work
        self._lead = 0  # work before its turn at which it is sent
        self._prefill: Prefill | None = None

    @property
    def is_prefilling(self) -> bool:
        return self._prefill is not None

    def _may_go(self, planned: dict[Target, float], now: float) -> bool:
        if self._plan is None or now >= self._deadline:
            return True
        target, work = self._plan
        if target in planned:
            return False
        backlog = target.watched_backlog(now) - self._lead
        return backlog <= 0 or backlog + work <= STEP_WORK

    def _add_to(self, planned: dict[Target, float]) -> None:
        if self._plan:
            target, work = self._plan
            planned[target] = planned.get(target, 0.0) + work

    def _advance(self, left: float, now: float, *, timed: bool) -> None:
        if self.offer and self._prefill:
            self.offer.target.advance(self._prefill, left, now, timed=timed)
            self._prefill = self._prefill if left else None


class Scheduler:
    def __init__(
        self, index: PrefixIndex, *, max_hold_s: float = MAX_HOLD_S, max_held: int = MAX_HELD
    ) -> None:
        self.held: dict[QueuedRequest, None] = {}
        self._index = index
        self._max_hold_s = max_hold_s
        self._max_held = max_held
        self._pricer = CostModel()
        self._planned: dict[Target, float] = {}  # by the last dispatch, and by arrivals since
        self._bookings = 0

    def quote(
        self, targets: Iterable[Target], prompts: Sequence[Prompt], now: float = 0.0
    ) -> Scores:
        """Price a request, and book nothing."""
        demand, listed = Lookup(prompts), list(targets)
        demand.look_up(self._index, listed)
        return Scores(demand, self._pricer.prices(demand, listed, now))

    def submit(self, ticket: QueuedRequest, now: float) -> list[QueuedRequest]:
        """The tickets that are released, this one among them unless it is held."""
        ticket._is_open = True
        ticket._deadline = now + self._max_hold_s if ticket.may_wait else now
        ticket.prefixes.add_to(self._pricer.unfinished)
        is_long = len(self.held) > LONG_QUEUE
        planned = self._planned if is_long else {}
        if self._try(ticket, planned, now, queues=bool(self.held) and not is_long):
            return [ticket]
        self.held[ticket] = None
        released = self.dispatch(now) if len(self.held) > 1 and not is_long else []
        if len(self.held) > self._max_held:
            self.finish(ticket, now)
            raise QueueFull
        if is_long:
            ticket._reprice_at = now  # it may pass those that it was priced behind
            ticket._add_to(planned)
        return released

    def dispatch(self, now: float) -> list[QueuedRequest]:
        """Release what can go: booked, or with no offer if it has no targets left."""
        planned = self._planned = {}  # work that is held for each target, ahead in the order
        released: list[QueuedRequest] = []
        for place, ticket in enumerate(sorted(self.held, key=attrgetter("_rank"))):
            stale = now >= ticket._reprice_at and place - len(released) < REPRICED
            if (stale or ticket._may_go(planned, now)) and self._try(ticket, planned, now):
                del self.held[ticket]
                released.append(ticket)
            else:
                ticket._add_to(planned)
        return released

    def first_token(self, ticket: QueuedRequest, now: float) -> None:
        ticket._advance(0.0, now, timed=ticket.streams)

    def recheck(self, ticket: QueuedRequest, now: float) -> None:
        """An unstreamed reply does not show how far prefill has got, but the pod's events do."""
        if ticket.streams or not (ticket._prefill and ticket.offer and ticket.offer.target.cache):
            return
        target, cache = ticket.offer.target, ticket.offer.target.cache
        ticket.look_up(self._index, [target])
        cached = ticket.hits[cache].hit_tokens if cache in ticket.hits else 0
        unannounced = cache.block_size * len(ticket.prompts)  # each prompt's last block
        done = ticket.prompt_tokens - cached <= unannounced
        left = 0.0 if done else work(cached, ticket.prompt_tokens)
        progressed = cached > ticket.offer.hit_tokens
        if done or (progressed and left < ticket._prefill.work):
            ticket._advance(left, now, timed=progressed)

    def finish(self, ticket: QueuedRequest, now: float) -> None:
        if not ticket._is_open:
            return
        ticket._is_open = False
        self.held.pop(ticket, None)
        ticket.prefixes.remove_from(self._pricer.unfinished)
        if ticket.offer:
            ticket._advance(0.0, now, timed=False)
            ticket.prefixes.remove_from(ticket.offer.target.prefixes, ticket.offer.hit_tokens)
            ticket.offer.target.end(ticket.prompt_tokens)

    def observe(self, target: Target, load: Load, now: float, pace: int = 1) -> None:
        """`pace` is how many times rarer than usual the readings are."""
        target.observe(load, now + pace * READING_TTL_S)

    def _try(
        self,
        ticket: QueuedRequest,
        planned: dict[Target, float],
        now: float,
        *,
        queues: bool = False,
    ) -> bool:
        """Plan the ticket on its cheapest target, and book it if it may go.

        One that `queues` behind others only gets its rank here, and `dispatch` then decides.
        """
        targets = list(ticket.targets())
        if not targets:
            return True
        must_go = now >= ticket._deadline
        offer = self._choose(ticket, targets, {} if must_go else planned, now)
        ticket._reprice_at = now if queues else now + PLAN_TTL_S
        goes = must_go or (not queues and ticket._may_go(planned, now))
        if goes:
            self._book(ticket, offer, now)
        return goes

    def _choose(
        self, ticket: QueuedRequest, targets: list[Target], planned: dict[Target, float], now: float
    ) -> Candidate:
        ticket.look_up(self._index, targets)
        prices = self._pricer.prices(ticket, targets, now)
        offer = ticket.offer_at(prices, prices.cheapest(planned))
        least_s = prices.least_prefill / offer.target.speed
        ticket._plan = offer.target, offer.cost.prefill
        ticket._rank = ticket.priority, least_s + AGEING * ticket._deadline
        ticket._lead = STEP_WORK if len(self.held) >= DEEP_QUEUE * len(targets) else 0
        return offer

    def _book(self, ticket: QueuedRequest, offer: Candidate, now: float) -> None:
        ticket.offer, target, cost = offer, offer.target, offer.cost
        watched = ticket.streams or bool(ticket.prompts and target.cache)
        ticket._prefill = target.start(ticket.prompt_tokens, cost.prefill, now, is_watched=watched)
        ticket.prefixes.add_to(target.prefixes, ticket.offer.hit_tokens)
        self._pricer.note_booking(ticket, target)
        target.last_booking = self._bookings = self._bookings + 1
