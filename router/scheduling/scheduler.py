"""Which target gets each of one model's requests, and when. docs/routing.md has the reasons.

A request goes to the target of least cost. While that target is busy with prefill or has no room,
the request is queued, so that a shorter one can pass it and the choice can still change. A request
is queued, assigned, or released with no target, and `finish` undoes whichever it is.

A tenant's request has a `Claim`. It also waits for its tenant's turn, and for room on the target.

The steps that every request takes are in cext/cost/planner.pxi.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from ...cext.cost.load import work
from ...cext.cost.native import Candidate, Costs, Lookup, Planner
from ...cext.cost.native import QueuedRequest as QueuedRequest
from ...config.settings import MAX_HELD, MAX_HOLD_S, MediumWeights
from . import constants
from .affinity import Affinity, hashed_target
from .costs import FindHits
from .fair_shares import FairShares
from .loading import time_loads
from .target import Target

_Planned = dict[Target, float]  # the work that is queued ahead, for each target


class QueueFull(Exception):
    """The request would have to be queued, and the queue is full."""


class Scheduler(Planner):
    """Assigns each request to its cheapest target, or queues it until that one has room."""

    shares: FairShares

    def __init__(
        self, find_hits: FindHits, max_wait_s: float = MAX_HOLD_S, max_queued: int = MAX_HELD
    ) -> None:
        self._affinity, self._weights = Affinity(), MediumWeights()
        super().__init__(constants, find_hits, FairShares(), self._affinity.remember)
        self.set_limits(max_wait_s, max_queued)

    def set_limits(self, max_wait_s: float, max_queued: int) -> None:
        self.max_wait_s, self._max_queued = max_wait_s, max_queued

    def set_weights(self, weights: MediumWeights) -> None:
        self._weights = weights

    def submit(self, request: QueuedRequest, now: float) -> list[QueuedRequest]:
        """Return the requests that are released, this one among them unless it is queued."""
        return [request] if self.admit(request, now) else self.enqueue(request, now)

    def enqueue(self, request: QueuedRequest, now: float) -> list[QueuedRequest]:
        """Queue a request that `admit` has not released. Return those that are released now."""
        claim, is_long = request.claim, len(self.queue) > constants.LONG_QUEUE
        self.queue[request] = None
        released = self.dispatch(now) if len(self.queue) > 1 and not is_long else []
        queued = self.shares.waiting_of(claim.tenant) if claim else len(self.queue)
        if queued > self._max_queued and not released:
            self.finish(request, now)
            raise QueueFull
        if is_long:
            request.recost_at = now  # it may pass those that it was planned behind
            request.add_to(self.planned)
        return released

    def dispatch(self, now: float) -> list[QueuedRequest]:
        """Return the requests that leave the queue: assigned, or with no target left."""
        planned: _Planned = {}
        self.planned = planned
        released: list[QueuedRequest] = []
        order = self._in_turn(now) if self.shares.has_waiting else self._sorted(self.queue)
        for place, request in enumerate(order):
            stale = now >= request.recost_at and place - len(released) < constants.MAX_RECOSTED
            if (stale or request.may_go(planned, now)) and self.plan(request, planned, now):
                del self.queue[request]
                released.append(request)
            else:
                request.add_to(planned)
        return released

    def queued_work(self) -> dict[Target, float]:
        """The work of the queued requests, by the target that each is planned for."""
        planned: _Planned = {}
        for request in self.queue:
            request.add_to(planned)
        return planned

    def recheck(self, request: QueuedRequest, now: float) -> None:
        """Learn from the index how far an unstreamed prefill has got, which no reply shows."""
        chosen = request.assigned
        if request.streams or not (request.prefill and chosen and chosen.target.cache):
            return
        cache, cached = chosen.target.cache, request.cached_so_far(self.find_hits)
        unannounced = cache.block_size * len(request.prompts)  # each prompt's last block
        done = request.prompt_tokens - cached <= unannounced
        left = 0.0 if done else work(cached, request.prompt_tokens, constants.ATTENTION_TOKENS)
        progressed = cached > chosen.hit_tokens
        if done or (progressed and left < request.prefill.work):
            request.advance(left, now, timed=progressed)

    def _sorted(self, requests: Iterable[QueuedRequest]) -> list[QueuedRequest]:
        target_count = max(map(attrgetter("target_count"), self.queue), default=0)
        order = "overload_order" if self.is_overloaded(target_count) else "order"
        return sorted(requests, key=attrgetter(order))

    def _in_turn(self, now: float) -> list[QueuedRequest]:
        """By priority, and then by tenants' turns. Those that are due lead their tenant's."""
        due = [request for request in self.queue if now >= request.due_at]
        fresh = self._sorted([each for each in self.queue if now < each.due_at])
        best = min(map(attrgetter("priority"), self.queue))
        by_tenant: dict[str, list[QueuedRequest]] = defaultdict(list)
        for request in due + fresh:
            by_tenant[request.claim.tenant if request.claim else ""].append(request)
        places: dict[QueuedRequest, tuple[float, ...]] = {}
        rest: list[QueuedRequest] = []
        for requests in by_tenant.values():
            requests[0].recost_at = now  # so that it takes whichever target has just got room
            front = requests[: constants.MAX_IN_TURN]
            rest += requests[constants.MAX_IN_TURN :]
            turns = self.shares.turns(each.claim for each in front if each.claim)
            # Those from before there were tenants have no turn, and go first.
            for request, turn in zip(front, turns or [(0.0, 0)] * len(front), strict=True):
                priority = best if now >= request.due_at else request.priority
                places[request] = (priority, *turn)
        return sorted(places, key=places.__getitem__) + rest

    def _time_loads(self, lookup: Lookup, targets: Sequence[Target]) -> None:
        time_loads(lookup, targets, self._weights)

    def _sticky_target(self, lookup: Lookup, targets: Sequence[Target]) -> Target | None:
        """The target that is taken to have the conversation, where the index cannot tell."""
        if (name := lookup.conversation) is None or not targets:
            return None
        if not lookup.prompts:
            return self._affinity.recall(name, targets) or hashed_target(name, targets)
        sticky = hashed_target(name, targets)
        return sticky if sticky.cache is None else None

    def _with_room(
        self,
        request: QueuedRequest,
        costs: Costs,
        cheapest: Candidate,
        planned: _Planned,
        now: float,
    ) -> Candidate:
        """The choice for a tenant's request, to which a target with no room costs a wait."""
        self.shares.estimate(claim := request.claim, cheapest.hit_tokens)
        if cheapest.target.room.fits(claim, now):
            return cheapest
        full = (target for target in costs.targets if not target.room.fits(claim, now))
        waits = {target: planned.get(target, 0.0) + constants.FULL_WORK for target in full}
        candidate = request.candidate(costs, costs.cheapest(planned | waits))
        self.shares.estimate(claim, candidate.hit_tokens)
        return candidate
