"""Which target gets each of one model's requests, and when. docs/routing.md has the reasons.

A request goes to the target of least cost. While that target is busy with prefill or has no room,
the request is queued, so that a shorter one can pass it and the choice can still change. A request
is queued, assigned, or released with no target, and `finish` undoes whichever it is.

A tenant's request has a `Claim`. It also waits for its tenant's turn, and for room on the target.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from ...cext.cost.costs import Costs
from ...cext.cost.load import Prefill, work
from ...config.settings import MAX_HELD, MAX_HOLD_S, MediumWeights
from ...indexer import Prompt
from . import constants
from .claim import Claim
from .costs import NO_HIT, Candidate, CostModel, FindHits, Lookup
from .fair_shares import FairShares
from .target import Target

_Planned = dict[Target, float]  # the work that is queued ahead, for each target
_ASSIGNMENTS = itertools.count()  # of all models, as a request with no model may use any target


class QueueFull(Exception):
    """The request would have to be queued, and the queue is full."""


class QueuedRequest(Lookup):
    """One request, from `submit` to `finish`. A lower `priority` goes first."""

    claim: Claim | None = None  # set before `submit`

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
        self.assigned: Candidate | None = None
        self.gpu_hit = 0  # tokens, on that target when it was assigned
        self.queued_s = 0.0  # kept by whoever waits for it
        self._is_open = False  # from `submit` to `finish`
        self._due_at = self._deadline = self._recost_at = 0.0
        self._order = self._overload_order = (priority, 0.0)
        self._plan: tuple[Target, float] | None = None  # while queued: where, and with what work
        self._lead = 0  # work before its turn at which it is sent
        self._minds_memory, self._target_count = False, 0
        self._prefill: Prefill | None = None
        self._declines_hit = False  # its target has tokens in a tier, and will compute them

    @property
    def is_prefilling(self) -> bool:
        return self._prefill is not None

    def cached_so_far(self, find_hits: FindHits) -> int:
        """The tokens that its target has by now. A hit that it declines is no sign of progress."""
        assert self.assigned
        target = self.assigned.target
        self.update(find_hits, [target])
        if self._declines_hit:
            return max(self.assigned.hit_tokens, self.gpu_hit_tokens(target))
        return self.hit_tokens(target)

    def _may_go(self, planned: _Planned, now: float) -> bool:
        if self._plan is None or now >= self._deadline:
            return True
        target, work = self._plan
        if target in planned:
            return False
        backlog = target.watched_backlog(now) - self._lead
        if backlog > 0 and backlog + work > constants.STEP_WORK:
            return False
        if self.claim:
            return target.room.fits(self.claim, now)
        return not (self._minds_memory and target.must_make_room(self.prefixes, now))

    def _add_to(self, planned: _Planned) -> None:
        if self._plan:
            target, work = self._plan
            planned[target] = planned.get(target, 0.0) + (self.claim.work if self.claim else work)

    def _advance(self, left: float, now: float, *, timed: bool) -> None:
        if self.assigned and self._prefill:
            self.assigned.target.advance(self._prefill, left, now, timed=timed)
            self._prefill = self._prefill if left else None


class Scheduler:
    """Assigns each request to its cheapest target, or queues it until that one has room."""

    def __init__(
        self, find_hits: FindHits, max_wait_s: float = MAX_HOLD_S, max_queued: int = MAX_HELD
    ) -> None:
        self.queue: dict[QueuedRequest, None] = {}
        self._find_hits, self._max_wait_s, self._max_queued = find_hits, max_wait_s, max_queued
        self.shares = FairShares()
        self._cost_model = CostModel()
        self._planned: _Planned = {}  # by the last dispatch, and by arrivals since

    def set_limits(self, max_wait_s: float, max_queued: int) -> None:
        self._max_wait_s, self._max_queued = max_wait_s, max_queued

    def set_weights(self, weights: MediumWeights) -> None:
        self._cost_model.weights = weights

    def score(self, lookup: Lookup, targets: Sequence[Target], now: float = 0.0) -> Costs:
        """The request's cost on each target. Nothing is assigned."""
        lookup.update(self._find_hits, targets)
        costs = self._cost_model.costs(lookup, targets, now)
        # In overload, all room will soon be taken, and a hit given up for it only adds work.
        if not self._is_overloaded(len(targets)):
            costs.add_memory(constants, lookup.prompt_tokens, now)
        return costs

    def submit(self, request: QueuedRequest, now: float) -> list[QueuedRequest]:
        """Return the requests that are released, this one among them unless it is queued."""
        request._is_open = True
        request._due_at = request._deadline = now + self._max_wait_s if request.may_wait else now
        if claim := request.claim:
            self.shares.add(claim)
            if request._deadline > now:  # or a flood would end up in the engines' own queues
                request._deadline = math.inf
        request.prefixes.add_to(self._cost_model.unfinished)
        is_long = len(self.queue) > constants.LONG_QUEUE
        planned = self._planned if is_long else {}
        if self._try(request, planned, now, queues=bool(self.queue) and not is_long):
            return [request]
        self.queue[request] = None
        released = self.dispatch(now) if len(self.queue) > 1 and not is_long else []
        queued = self.shares.waiting_of(claim.tenant) if claim else len(self.queue)
        if queued > self._max_queued and not released:
            self.finish(request, now)
            raise QueueFull
        if is_long:
            request._recost_at = now  # it may pass those that it was planned behind
            request._add_to(planned)
        return released

    def dispatch(self, now: float) -> list[QueuedRequest]:
        """Return the requests that leave the queue: assigned, or with no target left."""
        planned = self._planned = {}
        released: list[QueuedRequest] = []
        order = self._in_turn(now) if self.shares.has_waiting else self._sorted(self.queue)
        for place, request in enumerate(order):
            stale = now >= request._recost_at and place - len(released) < constants.MAX_RECOSTED
            if (stale or request._may_go(planned, now)) and self._try(request, planned, now):
                del self.queue[request]
                released.append(request)
            else:
                request._add_to(planned)
        return released

    def queued_work(self) -> dict[Target, float]:
        """The work of the queued requests, by the target that each is planned for."""
        planned: _Planned = {}
        for request in self.queue:
            request._add_to(planned)
        return planned

    def first_token(self, request: QueuedRequest, now: float) -> None:
        request._advance(0.0, now, timed=request.streams)
        if request.claim and request.assigned:
            request.assigned.target.room.first_token(request.claim)

    def recheck(self, request: QueuedRequest, now: float) -> None:
        """Learn from the index how far an unstreamed prefill has got, which no reply shows."""
        chosen = request.assigned
        if request.streams or not (request._prefill and chosen and chosen.target.cache):
            return
        cache, cached = chosen.target.cache, request.cached_so_far(self._find_hits)
        unannounced = cache.block_size * len(request.prompts)  # each prompt's last block
        done = request.prompt_tokens - cached <= unannounced
        left = 0.0 if done else work(cached, request.prompt_tokens, constants.ATTENTION_TOKENS)
        progressed = cached > chosen.hit_tokens
        if done or (progressed and left < request._prefill.work):
            request._advance(left, now, timed=progressed)

    def finish(self, request: QueuedRequest, now: float) -> None:
        if not request._is_open:
            return
        request._is_open = False
        self.queue.pop(request, None)
        request.prefixes.remove_from(self._cost_model.unfinished)
        if chosen := request.assigned:
            request._advance(0.0, now, timed=False)
            request.prefixes.remove_from(chosen.target.prefixes, request.gpu_hit)
            chosen.target.end(request.prefixes, request.prompt_tokens, now)
        if request.claim:
            self.shares.remove(request.claim)
            if chosen:
                chosen.target.room.remove(request.claim)

    def _is_overloaded(self, target_count: int) -> bool:
        return len(self.queue) >= constants.OVERLOAD_QUEUE * target_count

    def _sorted(self, requests: Iterable[QueuedRequest]) -> list[QueuedRequest]:
        target_count = max(map(attrgetter("_target_count"), self.queue), default=0)
        order = "_overload_order" if self._is_overloaded(target_count) else "_order"
        return sorted(requests, key=attrgetter(order))

    def _in_turn(self, now: float) -> list[QueuedRequest]:
        """By priority, and then by tenants' turns. Those that are due lead their tenant's."""
        due = [request for request in self.queue if now >= request._due_at]
        fresh = self._sorted([each for each in self.queue if now < each._due_at])
        best = min(map(attrgetter("priority"), self.queue))
        by_tenant: dict[str, list[QueuedRequest]] = defaultdict(list)
        for request in due + fresh:
            by_tenant[request.claim.tenant if request.claim else ""].append(request)
        places: dict[QueuedRequest, tuple[float, ...]] = {}
        rest: list[QueuedRequest] = []
        for requests in by_tenant.values():
            requests[0]._recost_at = now  # so that it takes whichever target has just got room
            front = requests[: constants.MAX_IN_TURN]
            rest += requests[constants.MAX_IN_TURN :]
            turns = self.shares.turns(each.claim for each in front if each.claim)
            # Those from before there were tenants have no turn, and go first.
            for request, turn in zip(front, turns or [(0.0, 0)] * len(front), strict=True):
                priority = best if now >= request._due_at else request.priority
                places[request] = (priority, *turn)
        return sorted(places, key=places.__getitem__) + rest

    def _try(
        self, request: QueuedRequest, planned: _Planned, now: float, queues: bool = False
    ) -> bool:
        """Plan the request on its cheapest target, and return whether it is released.

        One that `queues` behind others only gets its place here, and `dispatch` then decides.
        """
        targets = list(request.targets())
        if not targets:
            return True
        must_go = now >= request._deadline
        candidate = self._choose(request, targets, {} if must_go else planned, now)
        request._recost_at = now if queues else now + constants.PLAN_TTL_S
        goes = must_go or (not queues and request._may_go(planned, now))
        if goes:
            self._assign(request, candidate, now)
        return goes

    def _choose(
        self, request: QueuedRequest, targets: list[Target], planned: _Planned, now: float
    ) -> Candidate:
        costs = self.score(request, targets, now)
        candidate = request.candidate(costs, costs.cheapest(planned))
        if claim := request.claim:
            self.shares.estimate(claim, candidate.hit_tokens)
            if not candidate.target.room.fits(claim, now):
                full = (target for target in targets if not target.room.fits(claim, now))
                waits = {target: planned.get(target, 0.0) + constants.FULL_WORK for target in full}
                candidate = request.candidate(costs, costs.cheapest(planned | waits))
                self.shares.estimate(claim, candidate.hit_tokens)
        target, size = request._plan = candidate.target, candidate.cost.prefill
        request._target_count = len(targets)
        request._minds_memory = not self._is_overloaded(len(targets))
        # With the logarithm, shorter requests pass even the longest one for only a few seconds.
        damped = constants.LONG_WORK * math.log1p(size / constants.LONG_WORK)
        due = constants.AGEING * request._due_at
        request._order = request.priority, damped / target.speed + due
        request._overload_order = request.priority, size / target.speed + due
        is_deep = len(self.queue) >= constants.DEEP_QUEUE * len(targets)
        # What an engine already has, another tenant's request cannot pass.
        request._lead = constants.STEP_WORK if is_deep and not claim else 0
        return candidate

    def _assign(self, request: QueuedRequest, candidate: Candidate, now: float) -> None:
        request.assigned, target, work = candidate, candidate.target, candidate.cost.prefill
        watched = request.streams or bool(request.prompts and target.cache)
        prefixes, length = request.prefixes, request.prompt_tokens
        request._prefill = target.start(prefixes, length, work, now, is_watched=watched)
        request.gpu_hit = request.gpu_hit_tokens(target)
        indexed = request.hits.get(target.cache, NO_HIT)
        request._declines_hit = indexed.hit_tokens > candidate.hit_tokens
        prefixes.add_to(target.prefixes, request.gpu_hit)
        target.add_to_cache(length - request.gpu_hit, now)
        self._cost_model.note_assignment(request, target)
        target.last_assigned = next(_ASSIGNMENTS)
        if request.claim:
            self.shares.charge(request.claim, now)
            target.room.add(request.claim, streams=request.streams)
