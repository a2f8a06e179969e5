"""Each tenant's limits on requests in flight and on tokens a minute.

Tokens are a leaky bucket: what a tenant owes drains at `tokens_per_minute`, and a request is let in
if its prompt fits on top. What it really used is charged at its end, which may overfill the bucket.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol

from ..net.errors import ApiError, is_anthropic

MINUTE_S = 60


class Limits(NamedTuple):
    max_in_flight: int | None
    tokens_per_minute: int | None


class Standing(NamedTuple):
    """What a tenant has in use."""

    in_flight: int
    owed_tokens: float


@dataclass
class Account:
    """One tenant's use of this gateway."""

    open: set[int] = field(default_factory=set)  # its reservations' numbers
    limits: Limits = Limits(None, None)  # noqa: RUF009 (immutable); those of its newest request
    owed_tokens: float = 0.0
    drained_at: float = 0.0

    def standing(self, now: float) -> Standing:
        per_minute = self.limits.tokens_per_minute or 0
        drained = per_minute * (now - self.drained_at) / MINUTE_S
        self.owed_tokens = max(0.0, self.owed_tokens - drained) if per_minute else 0.0
        self.drained_at = now
        return Standing(len(self.open), self.owed_tokens)


@dataclass(eq=False)
class Reservation:
    """One request's place within its tenant's limits."""

    tenant: str
    number: int
    limits: Limits
    tokens: int
    standing: Standing  # with this request
    _on_settle: Callable[["Reservation", int], None]
    is_shared: bool = False  # the other replicas count its tokens

    def settle(self, used_tokens: int) -> None:
        self._on_settle(self, used_tokens)

    def headers(self, path: str) -> dict[str, str]:
        return _headers(self.limits, self.standing, path)


class Shared(Protocol):
    """The same accounts, over all replicas."""

    async def reserve(self, reservation: Reservation) -> Standing | None:
        """Count it if it fits. Return the standing before that, or None if it is not known."""

    def settle(self, reservation: Reservation, more_tokens: int) -> None: ...


class Limiter(Protocol):
    """`Quotas`, which may be in another process. Its methods raise `ApiError`."""

    async def check(self, tenant: str, limits: Limits, path: str) -> None:
        """Refuse a tenant that is at its limits, by what this gateway alone has seen."""

    async def reserve(self, tenant: str, limits: Limits, tokens: int, path: str) -> Reservation:
        """Count a request with a prompt of that many tokens."""


class Quotas:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self.shared: Shared | None = None
        self._now, self._numbers = now, itertools.count()

    async def check(self, tenant: str, limits: Limits, path: str) -> None:
        self._room_for(tenant, limits, 0, path)

    async def reserve(self, tenant: str, limits: Limits, tokens: int, path: str) -> Reservation:
        before, account = self._room_for(tenant, limits, tokens, path), self.accounts[tenant]
        reservation = Reservation(tenant, next(self._numbers), limits, tokens, before, self._settle)
        account.open.add(reservation.number)
        account.owed_tokens += tokens
        try:
            if self.shared and any(limits):
                before = await self.shared.reserve(reservation) or before
                _check(tenant, limits, before, tokens, path)
        except BaseException:
            reservation.settle(0)
            raise
        reservation.standing = Standing(before.in_flight + 1, before.owed_tokens + tokens)
        return reservation

    def _room_for(self, tenant: str, limits: Limits, tokens: int, path: str) -> Standing:
        account, now = self.accounts[tenant], self._now()
        standing = account.standing(now)  # drained at the old rate, if a reload has changed it
        account.limits = limits
        _check(tenant, limits, standing, tokens, path)
        return standing

    def _settle(self, reservation: Reservation, used_tokens: int) -> None:
        account, more_tokens = self.accounts[reservation.tenant], used_tokens - reservation.tokens
        account.open.remove(reservation.number)
        account.standing(self._now())
        account.owed_tokens = max(0.0, account.owed_tokens + more_tokens)
        if self.shared and any(reservation.limits):
            self.shared.settle(reservation, more_tokens if reservation.is_shared else used_tokens)


def _check(tenant: str, limits: Limits, standing: Standing, tokens: int, path: str) -> None:
    max_in_flight, per_minute = limits
    extra = {}
    if per_minute and tokens > per_minute:
        cause = f"may use {per_minute} tokens a minute, and this prompt alone has {tokens}"
        wait_s, extra = float(MINUTE_S), {"x-should-retry": "false"}
    elif per_minute and math.ceil(standing.owed_tokens) + tokens > per_minute:
        cause = f"has used its {per_minute} tokens a minute"
        wait_s = (math.ceil(standing.owed_tokens) + tokens - per_minute) / per_minute * MINUTE_S
    elif max_in_flight and standing.in_flight >= max_in_flight:
        cause, wait_s = f"already has its {max_in_flight} requests in flight", 1.0
    else:
        return
    headers = _headers(limits, standing, path) | extra | {"Retry-After": str(math.ceil(wait_s))}
    raise ApiError(429, f"tenant {tenant!r} {cause}", "rate_limit_exceeded", headers)


def _headers(limits: Limits, standing: Standing, path: str) -> dict[str, str]:
    """OpenAI's rate-limit headers, and on Anthropic's routes theirs too."""
    used, headers = {}, {}
    if most := limits.max_in_flight:
        used["requests"] = most, standing.in_flight, int(standing.in_flight >= most)
    if most := limits.tokens_per_minute:
        owed = math.ceil(standing.owed_tokens)
        used["tokens"] = most, owed, math.ceil(owed / most * MINUTE_S)
    for unit, (limit, taken, reset_s) in used.items():
        values = {"limit": str(limit), "remaining": str(max(0, limit - taken))}
        for name, value in (values | {"reset": f"{reset_s}s"}).items():
            headers[f"x-ratelimit-{name}-{unit}"] = value
        if is_anthropic(path):
            reset = datetime.now(UTC) + timedelta(seconds=min(reset_s, 2**31))
            for name, value in (values | {"reset": f"{reset:%Y-%m-%dT%H:%M:%SZ}"}).items():
                headers[f"anthropic-ratelimit-{unit}-{name}"] = value
    return headers
