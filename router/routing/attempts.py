"""One request's attempts: where it may go next, whether it gets another, and whose fault they were.

A failure counts against a pod once another pod has served the same request. So a request that
fails everywhere, or a key that is wrong everywhere, ejects nothing.
"""

import math
import random
import time

from ..engines.failures import ENGINE_WIDE, MAYBE_THE_CLIENTS, NOT_A_FAULT, REFUSALS, Failure
from ..fleet.eligibility import eligible
from ..fleet.fleet import Fleet
from ..fleet.pod import Engine
from ..scheduling.scheduler import QueuedRequest
from .messages import RouteRequest
from .queue import Queue

MAX_ATTEMPTS = 3  # that reach a pod
MAX_HARMFUL = 2  # of those, that a pod worked on: it may be the request that brings pods down
BUSY_PAUSE_S = (0.2, 1.5)  # before a request that had to move is offered to busy pods again

_Failed = list[tuple[Engine, Failure]]


class Attempts:
    """The pods that one request has tried, and how each failed."""

    def __init__(self, request: RouteRequest, fleet: Fleet) -> None:
        self.request, self._fleet = request, fleet
        self.tried: _Failed = []  # those that were followed by another
        self.failed: _Failed = []  # all whose fault is still open
        self.prefilled_on: Engine | None = None
        self.waiting: tuple[Queue, QueuedRequest] | None = None  # from `submit` until a route
        self.was_routed = False
        self._moved_at = -math.inf

    def engines(self) -> list[Engine]:
        """The engines that may get the next attempt."""
        request = self.request
        if request.stage == "prefill":
            pods = (pod for pod in self._fleet.usable(request.model) if pod.only_prefills)
            fitting = (pod for pod in pods if pod.max_model_len >= request.context)
            return eligible(fitting, time.monotonic())
        is_limited = request.owner or self.tried or request.refusing_pods
        if request.model is not None and request.only_pods is None and not is_limited:
            serving = self._fleet.serving(request.model)
            if request.context <= serving.min_context:
                return serving.eligible
        return self._engines_after(self.tried)

    def has_other(self, engine: Engine, failure: Failure) -> bool:
        """Whether any engine could take the request after that failure."""
        return bool(self._engines_after([*self.tried, (engine, failure)]))

    def may_retry(self, engine: Engine, failure: Failure) -> bool:
        """Whether the request would get another attempt after that failure."""
        if failure.kind == "not_found" and self.request.model is None:  # as a stored response
            return False
        kinds = [each.kind for _, each in self.tried if each.kind != "unreachable"] + [failure.kind]
        harmful = sum(kind not in REFUSALS for kind in kinds)
        has_attempts = len(kinds) < MAX_ATTEMPTS and harmful < MAX_HARMFUL
        is_allowed = has_attempts and engine.failure_stats.may_retry(failure.kind)
        # An unreachable pod is now down, so such attempts cannot go on for long.
        return (is_allowed or failure.kind == "unreachable") and self.has_other(engine, failure)

    def add(self, engine: Engine, failure: Failure, *, is_retried: bool) -> None:
        engine.failure_stats.failed()
        if failure.kind not in MAYBE_THE_CLIENTS:
            engine.failure_stats.note(failure, time.monotonic())
        self.failed.append((engine, failure))
        if is_retried:
            self.tried.append((engine, failure))
            if failure.kind in ENGINE_WIDE:
                self._moved_at = time.monotonic()
        prefiller = self.prefilled_on
        if failure.kind == "handover" and prefiller and prefiller is not engine:
            self.add(prefiller, failure, is_retried=False)  # either end may be at fault

    def pause_for_room(self, max_s: float) -> float | None:
        """Return the pause before a request that has just had to move tries busy pods again."""
        if time.monotonic() >= self._moved_at + max_s:
            return None
        self.tried = [each for each in self.tried if each[1].kind != "busy"]
        self.failed = [each for each in self.failed if each[1].kind != "busy"]
        return random.uniform(*BUSY_PAUSE_S)

    def served_by(self, serving: Engine) -> None:
        """Blame the earlier failures, which are now shown to be their pods' fault."""
        failed, self.failed = self.failed, []
        for engine, failure in failed:
            if failure.kind in MAYBE_THE_CLIENTS:
                engine.failure_stats.note(failure, time.monotonic())
            is_proven = engine is not serving or failure.kind == "handover"
            if is_proven and failure.kind not in NOT_A_FAULT:
                self.blame(engine, failure, is_proven=True)

    def none_served(self) -> None:
        """Charge the retries to their budgets, except those of a client's invalid request."""
        for engine, failure in self.tried:
            if failure.kind not in NOT_A_FAULT:
                engine.failure_stats.wasted_retry(failure.kind)

    def blame(self, engine: Engine, failure: Failure, *, is_proven: bool) -> None:
        """A pod that refuses one client's key loses only the requests with that key."""
        if failure.kind != "key" or self.request.refusing_pods is None:
            self._fleet.blame(engine, failure, is_proven=is_proven)

    def _engines_after(self, tried: _Failed) -> list[Engine]:
        request, owner = self.request, self.request.owner
        pods = [
            pod
            for pod in self._fleet.usable(request.model)
            if not pod.only_prefills and (pod.name == owner.pod if owner else not pod.is_cordoned)
            if request.only_pods is None or pod.name in request.only_pods
        ]
        if request.refusing_pods:
            pods = [pod for pod in pods if pod.name not in request.refusing_pods] or pods
        for engine, failure in tried:
            if failure.kind == "bad_request":
                pods = [pod for pod in pods if pod.max_model_len > engine.pod.max_model_len]
        now, context = time.monotonic(), request.context
        if not tried:
            engines = eligible(pods, now, context, is_owner=bool(owner))
            return [each for each in engines if owner and each.dp_rank == owner.dp_rank] or engines
        # The same pod again, if need be: it may only have closed an idle connection.
        failed = {engine.pod for engine, failure in tried if failure.kind != "handover"}
        excluded = {engine for engine, why in tried if why.kind not in ("no_reply", "handover")}
        context = min(context, max((pod.max_model_len for pod in pods), default=0))
        for some in ([pod for pod in pods if pod not in failed], pods):
            engines = eligible(some, now, context, is_retry=True, is_owner=bool(owner))
            if left := [e for e in engines if e not in excluded and e.pod.max_model_len >= context]:
                return left
        return []
