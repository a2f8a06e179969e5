"""Tenants' limits over all replicas, through Valkey or Redis.

One task sends all that has happened since its last round trip, so an end always precedes the next
request. A request in flight is a lease that its replica renews, so a dead replica's expire. While
Valkey does not answer, each replica keeps to the limits by itself.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from valkey.exceptions import ValkeyError

from .quotas import Limits, Reservation, Standing

log = logging.getLogger(__name__)

PREFIX = "kvfold:1:tenant"
LEASE_S = 5
RENEW_S = RETRY_S = 1.0

# It lets a request in by the same rule as `quotas._check`, and keeps time by Valkey's clock.
_SCRIPT = """
local leases, bucket, news = KEYS[1], KEYS[2], cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
for _, id in ipairs(news.renewed) do redis.call('ZADD', leases, now + news.lease_s, id) end
for _, id in ipairs(news.ended) do redis.call('ZREM', leases, id) end
redis.call('ZREMRANGEBYSCORE', leases, '-inf', now)
local in_flight, owed = redis.call('ZCARD', leases), 0
if news.per_minute > 0 then
  local last = redis.call('HMGET', bucket, 'owed', 'at')
  local drained = math.max(0, now - (tonumber(last[2]) or now)) * news.per_minute / 60
  owed = math.max(0, math.max(0, (tonumber(last[1]) or 0) - drained) + news.more_tokens)
end
local answers = {}
for place, ask in ipairs(news.asks) do
  local fits = (news.max_in_flight == 0 or in_flight < news.max_in_flight)
    and (news.per_minute == 0 or math.ceil(owed) + ask[2] <= news.per_minute)
  answers[place] = {fits and 1 or 0, in_flight, math.ceil(owed)}
  if fits then
    redis.call('ZADD', leases, now + news.lease_s, ask[1])
    in_flight, owed = in_flight + 1, owed + ask[2]
  end
end
redis.call('EXPIRE', leases, news.lease_s)
if news.per_minute > 0 then
  redis.call('HSET', bucket, 'owed', owed, 'at', now)
  redis.call('EXPIRE', bucket, math.ceil(owed / news.per_minute * 60) + 1)
end
return answers
"""


@dataclass
class _News:
    """What Valkey has yet to hear of one tenant."""

    asks: dict[Reservation, asyncio.Future[Standing | None]] = field(default_factory=dict)
    renewed: list[int] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    more_tokens: int = 0


class SharedQuotas:
    def __init__(self, connect: Callable[[], Any]) -> None:
        """`connect` returns a client of Valkey's, whose calls time out."""
        self._connect, self._name = connect, secrets.token_hex(8)
        self._news: dict[str, _News] = {}
        self._limits: dict[str, Limits] = {}  # of each tenant's newest request
        self._open: set[Reservation] = set()  # that were let in
        self._has_news = asyncio.Event()
        self._is_up, self._renew_at = True, 0.0

    async def reserve(self, reservation: Reservation) -> Standing | None:
        standing, self._limits[reservation.tenant] = None, reservation.limits
        if self._is_up:
            answer = asyncio.get_running_loop().create_future()
            self._news_of(reservation).asks[reservation] = answer
            standing = await answer
        self._open.add(reservation)
        return standing

    def settle(self, reservation: Reservation, more_tokens: int) -> None:
        self._open.discard(reservation)
        news = self._news_of(reservation)
        news.asks.pop(reservation, None)
        news.ended.append(reservation.number)
        news.more_tokens += more_tokens

    async def run(self) -> None:
        client = self._connect()
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RENEW_S):
                        await self._has_news.wait()
                try:
                    await self._exchange(client)
                    self._is_up = True
                except (ValkeyError, OSError) as error:
                    if self._is_up:
                        log.warning("tenants' limits now hold for each replica alone: %s", error)
                    self._go_down()
                    await asyncio.sleep(RETRY_S)
        finally:
            self._go_down()
            await client.aclose()

    def _go_down(self) -> None:
        self._is_up = False
        _answer_the_rest(self._news)

    def _news_of(self, reservation: Reservation) -> _News:
        self._has_news.set()
        return self._news.setdefault(reservation.tenant, _News())

    async def _exchange(self, client: Any) -> None:
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + RENEW_S
            for reservation in self._open:
                self._news_of(reservation).renewed.append(reservation.number)
        sent, self._news = self._news, {}
        self._has_news.clear()
        calls = client.pipeline(transaction=False)
        for tenant, news in sent.items():
            keys = (f"{PREFIX}:{kind}:{tenant}" for kind in ("requests", "tokens"))
            calls.eval(_SCRIPT, 2, *keys, self._encode(news, self._limits[tenant]))
        if not self._is_up:
            calls.eval("return 1", 0)
        try:
            for news, answers in zip(sent.values(), await calls.execute(), strict=False):
                asks = zip(news.asks.items(), answers, strict=True)
                for (reservation, answer), (fits, *standing) in asks:
                    if not answer.cancelled():
                        reservation.is_shared = bool(fits)
                        answer.set_result(Standing(*standing))
                    elif fits:  # its client has left meanwhile
                        self._news_of(reservation).more_tokens -= reservation.tokens
        finally:
            _answer_the_rest(sent)

    def _encode(self, news: _News, limits: Limits) -> bytes:
        return msgspec.json.encode(
            {
                "max_in_flight": limits.max_in_flight or 0,
                "per_minute": limits.tokens_per_minute or 0,
                "lease_s": LEASE_S,
                "renewed": [f"{self._name}-{number}" for number in news.renewed],
                "ended": [f"{self._name}-{number}" for number in news.ended],
                "more_tokens": news.more_tokens,
                "asks": [(f"{self._name}-{each.number}", each.tokens) for each in news.asks],
            }
        )


def _answer_the_rest(news: dict[str, _News]) -> None:
    for each in news.values():
        for answer in each.asks.values():
            if not answer.done():
                answer.set_result(None)
        each.asks.clear()
