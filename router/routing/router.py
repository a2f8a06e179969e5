"""`Router`: chooses a pod for each attempt at a request, and counts its load and its outcome.

interface.py describes the calls that a request makes.
"""

import time
from collections.abc import Callable, Sequence

from ...config import Settings
from ...indexer import Prompt
from ...indexer.service.indexer import Indexer
from ..engines.failures import Failure
from ..fleet.eligibility import engines_of, scorable
from ..fleet.fleet import Fleet, no_healthy_pod
from ..fleet.pod import Engine
from ..scheduling.costs import Candidate, Lookup
from ..scheduling.scheduler import QueuedRequest, Scheduler
from ..telemetry.counts import Counts
from ..telemetry.decisions import Reason, reason_by_hits
from .attempts import Attempts
from .claims import add_claim
from .in_flight import InFlight
from .messages import Abort, Outcome, Route, RouteRequest
from .queue import Queue
from .scores import Scores, blocks_by_pod, scores_of

MOVE_GAP_S = 0.01  # between the requests that leave a pod together


class Router:
    """Joins the fleet's pods, the indexer's hits and each model's queue into one choice."""

    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        indexer: Indexer,
        now: Callable[[], float] = time.monotonic,
        counts: Counts | None = None,
    ) -> None:
        """`now` is the event loop's clock."""
        self.on_abort: Callable[[Abort], None] = lambda _: None
        self._settings, self._fleet, self._indexer, self._now = settings, fleet, indexer, now
        self._counts = counts
        self._queues: dict[str | None, Queue] = {}  # by base model
        self._attempts: dict[int, Attempts] = {}  # these two, by the request's number
        self._in_flight: dict[int, InFlight] = {}

    def configure(self, settings: Settings) -> None:
        """Take over reloaded settings."""
        self._settings = settings
        for queue in self._queues.values():
            queue.scheduler.set_limits(settings.max_hold_s, settings.max_held_requests)
            queue.scheduler.set_weights(settings.medium_weights)

    async def acquire(self, request: RouteRequest) -> Route:
        try:
            return self.submit(request) or await self.wait_for_route(request)
        except BaseException:
            self._withdraw(self._attempts[request.number])
            raise

    def submit(self, request: RouteRequest) -> Route | None:
        """The start of `acquire`, which needs no task. After None, call `wait_for_route`."""
        attempts, queue = self._attempts_of(request), self._queue_for(request.model)
        if attempts.waiting:
            self._withdraw(attempts)
        queued = _queued(request, attempts)
        if request.tenant and (request.uses_engine or request.api):
            add_claim(queued, request, is_retry=bool(attempts.tried))
        attempts.waiting = queue, queued
        return None if queue.submit(queued) else self._send_off(attempts, queue, queued)

    async def wait_for_route(self, request: RouteRequest) -> Route:
        attempts = self._attempts[request.number]
        assert attempts.waiting
        queue, queued = attempts.waiting
        await queue.wait_for_turn(queued)
        return self._send_off(attempts, queue, queued)

    def begin(self, route: Route, status: int, *, is_success: bool) -> None:
        flight = self._in_flight[route.number]
        if status == 404:  # perhaps for an adapter that the pod has unloaded
            flight.engine.pod.describe_again()
        if is_success and flight.attempts.request.stage == "prefill":
            flight.attempts.prefilled_on = flight.engine
        elif is_success and flight.attempts.failed:
            flight.attempts.served_by(flight.engine)

    def note_output(self, route: Route, is_progress: bool) -> None:
        flight = self._in_flight[route.number]
        flight.health.was_heard = True
        if is_progress:
            flight.progress.has_advanced = True

    def first_token(self, route: Route) -> None:
        flight = self._in_flight[route.number]
        flight.has_token = flight.progress.has_advanced = True
        if flight.queued.streams:
            flight.queue.first_token(flight.queued)

    def lose_sight(self, route: Route) -> None:
        flight = self._in_flight[route.number]
        flight.has_token = True
        if claim := flight.queued.claim:
            flight.engine.room.first_token(claim)

    async def retry(self, route: Route, failure: Failure, *, can_resend: bool) -> float | None:
        flight = self._in_flight[route.number]
        attempts, engine = flight.attempts, flight.engine
        if failure.kind == "unreachable":
            engine.pod.mark_down(failure.cause)
        is_retried = can_resend and attempts.may_retry(engine, failure)
        attempts.add(engine, failure, is_retried=is_retried)
        pause_s = None
        if is_retried:
            if failure.kind == "not_found":
                engine.pod.describe_again()
            moves_all = failure.kind in ("stalled", "asleep")
            leaving = engine.progress.open - {flight} if moves_all else ()
            pause_s = MOVE_GAP_S * sum(not other.has_token for other in leaving)
        elif can_resend and failure.kind == "busy":
            pause_s = attempts.pause_for_room(self._settings.max_hold_s)
        if self._counts and pause_s is not None:
            self._counts.count_retry(failure.kind)
        return pause_s

    def fail(self, route: Route, failure: Failure) -> None:
        self._in_flight[route.number].fail(failure)

    def release(self, route: Route, outcome: Outcome) -> None:
        self._in_flight.pop(route.number).end(outcome)

    def close(self, request: RouteRequest, *, was_answered: bool = True) -> None:
        if not (attempts := self._attempts.pop(request.number, None)):
            return
        if attempts.waiting:
            self._withdraw(attempts)
        if flight := self._in_flight.pop(request.number, None):  # whose route came too late
            flight.end(Outcome())
        if attempts.failed and was_answered:
            attempts.none_served()

    async def needs_prefill_pod(self, request: RouteRequest) -> bool:
        if request.owner or not (engines := self._attempts_of(request).engines()):
            return False
        lookup = Lookup(request.prompts, request.guessed_tokens)
        costs = self._queue_for(request.model).scheduler.score(lookup, engines, self._now())
        cached = lookup.hit_tokens(costs.targets[costs.cheapest({})])
        return lookup.prompt_tokens - cached > self._settings.local_prefill_tokens

    async def score(
        self, model: str, prompts: Sequence[Prompt], context: int, *, explain: bool, blocks: bool
    ) -> Scores:
        serving, lookup, now = self._fleet.serving(model), Lookup(prompts), self._now()
        costs = self._queue_for(model).scheduler.score(lookup, serving.engines, now)
        fits_all = context <= serving.min_context
        usable = serving.scorable if fits_all else scorable(serving.pods, now, context)
        scores = scores_of(lookup, costs, usable, explain=explain)
        if blocks:
            scores.blocks = blocks_by_pod(self._indexer, lookup, serving.engines)
        self._indexer.record_queries("score", serving.info.base or "", prompts)
        return scores

    def queue_length(self) -> int:
        return sum(len(queue.scheduler.queue) for queue in self._queues.values())

    def backlog_seconds(self) -> dict[str, float]:
        """By base model, how long one pod would take over all that waits here and in the pods.

        It counts this gateway's requests, so the replicas' figures add up.
        """
        now, seconds = self._now(), dict[str, float]()
        queued = [queue.scheduler.queued_work() for queue in self._queues.values()]
        for engine in engines_of(self._fleet.pods.values()):
            work = engine.waiting_work(now) + sum(each.get(engine, 0.0) for each in queued)
            pod_speed = engine.speed * len(engine.pod.engines)
            seconds[engine.model] = seconds.get(engine.model, 0.0) + work / pod_speed
        return seconds

    def _send_off(self, attempts: Attempts, queue: Queue, queued: QueuedRequest) -> Route:
        if not (chosen := queued.assigned):
            raise no_healthy_pod()
        request = attempts.request
        flight = InFlight(attempts, queue, queued, chosen, self._indexer, self.on_abort)
        self._in_flight[request.number], attempts.waiting = flight, None
        if request.stage == "decode":
            queue.first_token(queued)  # it has no prefill to do
        elif request.prompts and not (queued.streams or request.skips_cache):
            queue.watch_prefill(queued)
        seen, engine = None, flight.engine
        if self._counts and request.prompts and not attempts.was_routed:
            step = cache.hit_step if (cache := engine.cache) else 0
            seen = self._counts.note_prompts(request.number, engine.model, request.prompts, step)
            attempts.was_routed = True
        return _route(flight, chosen, seen)

    def _withdraw(self, attempts: Attempts) -> None:
        if attempts.waiting:
            (queue, queued), attempts.waiting = attempts.waiting, None
            queue.finish(queued)

    def _attempts_of(self, request: RouteRequest) -> Attempts:
        if attempts := self._attempts.get(request.number):
            attempts.request = request  # which may be a changed copy
        else:
            attempts = self._attempts[request.number] = Attempts(request, self._fleet)
        return attempts

    def _queue_for(self, model: str | None) -> Queue:
        """Each base model has a queue of its own, so that a busy one delays no other."""
        base = self._fleet.serving(model).info.base if model else None
        if base not in self._queues:
            for gone in self._queues.keys() - {pod.model for pod in self._fleet.pods.values()}:
                if not self._queues[gone].scheduler.queue:
                    del self._queues[gone]
            limits = self._settings.max_hold_s, self._settings.max_held_requests
            self._queues[base] = Queue(Scheduler(self._indexer.lookup, *limits), self._now)
            self._queues[base].scheduler.set_weights(self._settings.medium_weights)
        return self._queues[base]


def _queued(request: RouteRequest, attempts: Attempts) -> QueuedRequest:
    """A request that cannot use the cache, or has been prefilled elsewhere, goes by load alone."""
    is_decode, length = request.stage == "decode", request.guessed_tokens
    if goes_by_load := request.skips_cache or is_decode:
        length = sum(len(prompt.tokens) for prompt in request.prompts) or length
    queued = QueuedRequest(
        () if goes_by_load else request.prompts,
        attempts.engines,
        length,
        None if goes_by_load else request.conversation,
        request.priority,
        # As a first token would, a prefill pod's reply marks the prefill's end.
        request.stage == "prefill" or (request.streams and not is_decode),
        request.api is not None and not (attempts.tried or is_decode),
    )
    if request.may_pull and request.stage == "whole":
        queued.may_pull = True
    return queued


def _route(flight: InFlight, chosen: Candidate, seen_tokens: int | None) -> Route:
    engine, queued, attempts = flight.engine, flight.queued, flight.attempts
    request, address, cost = attempts.request, engine.pod.address, chosen.cost
    hit = available = chosen.hit_tokens
    available_on = None
    for other in attempts.engines() if queued.longest_hit > hit else ():
        if (longer := queued.hit_tokens(other)) > available:
            available, available_on = longer, other.name
    return Route(
        request.number,
        engine.name,
        engine.dp_rank,
        flight.rank_header,
        address.url,
        address.authorization,
        engine.model,
        _reason_apart_from_hits(attempts, queued, engine) or reason_by_hits(hit, available, cost),
        queued.prompt_tokens,
        hit,
        available,
        available_on,
        cost,
        queued.queued_s,
        engine.followed.accuracy.omits_zero_hit(request.path),
        queued.pull_from(engine),
        seen_tokens,
        bool(attempts.failed) or request.stage == "prefill",
    )


def _reason_apart_from_hits(
    attempts: Attempts, queued: QueuedRequest, engine: Engine
) -> Reason | None:
    request = attempts.request
    if attempts.tried:
        return "retry"
    if request.owner:
        return "home"
    if queued.conversation and (not request.prompts or engine.cache is None):
        return "conversation"
    return None if request.prompts else "no_tokens"
