"""What became of requests: the newest one by one, and all of them over time. No I/O, no clock."""

from collections import deque
from http import HTTPStatus
from typing import Any, Literal

import msgspec

from ...cext.sums import Served, token_classes
from ..scheduling.costs import Cost
from .token_classes import TokenClasses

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
        return None if self.seen_tokens is None else TokenClasses(*token_classes(self))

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

    served: Served = msgspec.field(default_factory=Served)
    failed_requests: int = 0
    rejected_requests: int = 0
    blocks: int | None = None  # in the index, at the step's start; only of a log

    def __add__(self, later: "Point") -> "Point":
        return Point(
            self.served + later.served,
            self.failed_requests + later.failed_requests,
            self.rejected_requests + later.rejected_requests,
            later.blocks if self.blocks is None else self.blocks,
        )

    def describe(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        return {**fields.pop("served").as_dict(), **fields}


class DecisionLog:
    """The newest decisions, and sums over time.

    Past `MAX_POINTS` the oldest sum goes, or if it `keeps_all`, steps become twice as long.
    """

    def __init__(self, step_s: float = LIVE_STEP_S, *, keeps_all: bool = False) -> None:
        self.decisions: deque[Decision] = deque(maxlen=KEPT_DECISIONS)
        self.open: dict[int, Decision] = {}  # by number; they are not yet among those
        self._step_s = step_s
        self._keeps_all = keeps_all
        self._points: dict[float, Point] = {}

    def find(self, number: int) -> Decision | None:
        finished = (each for each in self.decisions if each.number == number)
        return self.open.get(number) or next(finished, None)

    def add_served(self, decision: Decision, t: float) -> None:
        (self._points.get(t // self._step_s) or self.point_at(t)).served.add(decision)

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
            {"t": step * self._step_s, **self._points[step].describe()}
            for step in sorted(self._points)
            if step >= since
        ]
        return {"now": now, "step_s": self._step_s, "points": points}

    def _coarsen(self) -> None:
        finer, self._points = self._points, {}
        self._step_s *= 2
        for step in sorted(finer):
            self._points[step // 2] = self._points.get(step // 2, Point()) + finer[step]
