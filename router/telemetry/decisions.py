"""What became of requests: the newest one by one, and all of them over time. No I/O, no clock."""

from collections import deque
from http import HTTPStatus
from typing import Any, Literal

import msgspec

from ..scheduling.costs import Cost
from .token_classes import TokenClasses, classify

KEPT_DECISIONS = 200
MAX_POINTS = 300
LIVE_STEP_S = 2.0
CLIENT_LEFT = 499  # as nginx logs it
_FAILED_AS: dict[str | None, int] = {
    "broke_off": 502,
    "failed_in_stream": 502,
    "refused_in_stream": 400,
}

Reason = Literal["cached", "no_hit", "load", "copy", "retry", "conversation", "no_tokens", "home"]


class Decision(msgspec.Struct):
    """One request, with nothing of its prompt but the length. docs/api.md has the fields."""

    id: str
    t: float
    trace_id: str | None = None
    status: int | None = None
    error: str | None = None
    model: str | None = None
    pod: str | None = None
    dp_rank: int | None = None
    prefill_pod: str | None = None
    reason: Reason | None = None
    fallback: str | None = None
    prompt_tokens: int = 0
    available_tokens: int = 0
    available_on: str | None = None
    predicted_tokens: int = 0
    delivered_tokens: int | None = None
    seen_tokens: int | None = None  # that an earlier prompt had; None if its tokens are unknown
    cost: Cost | None = None
    routing_s: float | None = None
    hold_s: float = 0.0
    ttft_s: float | None = None
    duration_s: float | None = None
    tenant: str | None = None
    method: str | None = None
    path: str | None = None
    requested_model: str | None = None
    adapter: str | None = None
    usage: Literal["reported", "estimated"] | None = None  # if it was counted, and used a pod
    cached_tokens: int | None = None
    output_tokens: int | None = None
    number: int = 0  # unlike its id, no other request has it
    hypothetical: bool = False  # a log does not say where it went, so its pod is the best one

    def outcome(self) -> int | None:
        """Its status, or if its reply began as a success and failed, the one that it deserved."""
        return _FAILED_AS.get(self.error, self.status)

    def time_per_output_token_s(self) -> float | None:
        if self.ttft_s is None or self.duration_s is None or (self.output_tokens or 0) < 2:
            return None
        return (self.duration_s - self.ttft_s) / ((self.output_tokens or 0) - 1)

    def token_classes(self) -> TokenClasses | None:
        """Return why each token hit or missed, or None if the prompt's tokens are unknown."""
        if self.seen_tokens is None:
            return None
        hit = self.predicted_tokens if self.delivered_tokens is None else self.delivered_tokens
        elsewhere = self.available_tokens if self.available_on else 0
        return classify(self.prompt_tokens, hit, elsewhere, self.seen_tokens)

    def describe(self) -> dict[str, Any]:
        fields, classes = msgspec.structs.asdict(self), self.token_classes()
        return {
            **{key: round(v, 6) if isinstance(v, float) else v for key, v in fields.items()},
            "cost": self.cost and self.cost.rounded(),
            "token_classes": classes and classes._asdict(),
        }


def reason_by_hits(hit_tokens: int, available_tokens: int, cost: Cost | None = None) -> Reason:
    if hit_tokens >= available_tokens:
        return "cached" if hit_tokens else "no_hit"
    return "copy" if cost and cost.recompute < 0 else "load"


class Point(msgspec.Struct):
    """Sums over one step of time. docs/api.md has the fields."""

    requests: int = 0
    failed_requests: int = 0
    rejected_requests: int = 0
    prompt_tokens: int = 0
    available_tokens: int = 0
    predicted_tokens: int = 0
    reported_tokens: int = 0  # of the prompts whose hit the engine reported
    delivered_tokens: int = 0
    classified_requests: int = 0
    unreported_requests: int = 0  # of those
    hypothetical_requests: int = 0
    hit_tokens: int = 0
    first_sight_tokens: int = 0
    elsewhere_tokens: int = 0
    evicted_tokens: int = 0
    unclassified_reported_tokens: int = 0
    unclassified_delivered_tokens: int = 0
    timed_requests: int = 0
    ttft_sum_s: float = 0.0
    ttft_max_s: float = 0.0
    blocks: int | None = None  # in the index, at the step's start; only of a log

    def __add__(self, later: "Point") -> "Point":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(later), strict=True)
        both = Point(*[first + second for first, second in list(pairs)[:-2]])
        both.ttft_max_s = max(self.ttft_max_s, later.ttft_max_s)
        both.blocks = later.blocks if self.blocks is None else self.blocks
        return both


class DecisionLog:
    """The newest decisions, and sums over time.

    Past `MAX_POINTS` the oldest sum goes, or if it `keeps_all`, steps become twice as long.
    """

    def __init__(self, step_s: float = LIVE_STEP_S, *, keeps_all: bool = False) -> None:
        self.decisions: deque[Decision] = deque(maxlen=KEPT_DECISIONS)
        self.open: dict[int, Decision] = {}  # by number; they are not yet among those
        self._step_s = step_s
        self._keeps_all = keeps_all
        self._points: dict[int, Point] = {}

    def find(self, number: int) -> Decision | None:
        finished = (each for each in self.decisions if each.number == number)
        return self.open.get(number) or next(finished, None)

    def add_served(self, decision: Decision, t: float) -> TokenClasses | None:
        """Add a served request to the sums, and return its token classes."""
        point = self.point_at(t)
        point.requests += 1
        point.prompt_tokens += decision.prompt_tokens
        point.available_tokens += decision.available_tokens
        point.predicted_tokens += decision.predicted_tokens
        if decision.delivered_tokens is not None:
            point.reported_tokens += decision.prompt_tokens
            point.delivered_tokens += decision.delivered_tokens
        if classes := decision.token_classes():
            point.classified_requests += 1
            point.unreported_requests += decision.delivered_tokens is None
            point.hypothetical_requests += decision.hypothetical
            point.hit_tokens += classes.hit
            point.first_sight_tokens += classes.first_sight
            point.elsewhere_tokens += classes.elsewhere
            point.evicted_tokens += classes.evicted
        elif decision.delivered_tokens is not None:
            point.unclassified_reported_tokens += decision.prompt_tokens
            point.unclassified_delivered_tokens += decision.delivered_tokens
        if decision.ttft_s is not None:
            point.timed_requests += 1
            point.ttft_sum_s += decision.ttft_s
            point.ttft_max_s = max(point.ttft_max_s, decision.ttft_s)
        return classes

    def add_error(self, status: int, t: float) -> None:
        """Count a request as failed, or as rejected if its client is at fault."""
        if status >= 500 or status == HTTPStatus.TOO_MANY_REQUESTS:
            self.point_at(t).failed_requests += 1
        elif status != CLIENT_LEFT:
            self.point_at(t).rejected_requests += 1

    def point_at(self, t: float) -> Point:
        while (step := int(t // self._step_s)) not in self._points:
            if len(self._points) < MAX_POINTS:
                self._points[step] = Point()
            elif self._keeps_all:
                self._coarsen()
            else:
                del self._points[next(iter(self._points))]
        return self._points[step]

    def history(self, now: float) -> dict[str, Any]:
        """The reply to GET /kv/v1/history. Steps in which nothing happened are left out."""
        since = -float("inf") if self._keeps_all else now / self._step_s - MAX_POINTS
        points = [
            {"t": step * self._step_s, **msgspec.structs.asdict(self._points[step])}
            for step in sorted(self._points)
            if step >= since
        ]
        return {"now": now, "step_s": self._step_s, "points": points}

    def _coarsen(self) -> None:
        finer, self._points = self._points, {}
        self._step_s *= 2
        for step in sorted(finer):
            self._points[step // 2] = self._points.get(step // 2, Point()) + finer[step]
