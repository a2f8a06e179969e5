"""What gateways tell one another through Valkey or Redis: their load, and responses' owners.

One task does it all, in one round trip a tick, and no request waits for it. Each replica writes its
whole load, so nothing needs repair after a fault, and a report that stops changing is a dead one's.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections import deque
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import valkey.asyncio
from valkey.exceptions import ValkeyError

from ...config import ConfigError
from ..fleet.eligibility import engines_of
from ..fleet.fleet import Fleet
from ..fleet.pod import Engine
from ..fleet.response_owners import MAX_REMEMBERED, Owner, ResponseOwners
from .messages import ReplicasStatus

log = logging.getLogger(__name__)

LOADS, OWNERS = "kvfold:1:loads", "kvfold:1:homes"  # a hash by replica; a stream
TICK_S = 0.1
TTL_S = 3.0  # of a report
TIMEOUT_S = RETRY_S = 1.0
OWNERS_TTL_S = 86_400
OWNERS_A_TICK = 1000

_Amount = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]


class _Report(msgspec.Struct, array_like=True):
    sequence: int
    # Of each busy engine: its pod, its rank, and its requests, their tokens and its backlog.
    loads: list[tuple[str, int, _Amount, _Amount, _Amount]]


@dataclass
class _Other:
    report: _Report
    changed_at: float


class Replicas:
    def __init__(self, url: str, fleet: Fleet, owners: ResponseOwners) -> None:
        self._url, self._fleet, self._owners = url, fleet, owners
        try:
            self.connect()
        except ValueError:  # its message may quote a password
            raise ConfigError("valkey: write it as valkey://[:PASSWORD@]HOST[:PORT][/DB]") from None
        self._name = secrets.token_hex(8).encode()
        self._sequence = itertools.count()
        self._others: dict[bytes, _Other] = {}
        self._loaded: set[Engine] = set()
        self._unsent: deque[tuple[str, Owner]] = deque(maxlen=MAX_REMEMBERED)
        self._owners.on_new = self._unsent.append
        self._last_owner = b"0"
        self._problem: str | None = "Valkey is yet to be reached"
        self._has_warned = False  # of the present problem

    def status(self) -> ReplicasStatus:
        return ReplicasStatus(self._problem, len(self._others))

    async def run(self) -> None:
        client = self.connect()
        try:
            while True:
                try:
                    await self._exchange(client)
                    self._report(None)
                except (ValkeyError, OSError) as error:
                    self._others, self._last_owner = {}, b"0"
                    self._report(str(error) or "no answer in time")
                self._share_load(time.monotonic())
                await asyncio.sleep(RETRY_S if self._problem else TICK_S)
        finally:
            await client.aclose()

    def connect(self) -> Any:
        """Return a new client, which connects when it is first used."""
        timeouts = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
        return valkey.asyncio.from_url(self._url, **timeouts)  # type: ignore[no-untyped-call]

    async def _exchange(self, client: Any) -> None:
        now, calls = time.monotonic(), client.pipeline(transaction=False)
        dead = [name for name, other in self._others.items() if now > other.changed_at + TTL_S]
        owners = list(itertools.islice(self._unsent, OWNERS_A_TICK))
        calls.hset(LOADS, self._name, self._own_report(now)).pexpire(LOADS, int(1000 * TTL_S))
        if dead:
            calls.hdel(LOADS, *dead)
        for owner in owners:
            calls.xadd(OWNERS, {"home": msgspec.msgpack.encode(owner)}, maxlen=MAX_REMEMBERED)
        if owners:
            calls.expire(OWNERS, OWNERS_TTL_S)
        calls.hgetall(LOADS).xread({OWNERS: self._last_owner}, count=2 * OWNERS_A_TICK)
        *_, reports, streams = await calls.execute()
        for _ in owners:
            self._unsent.popleft()
        self._take_reports(reports, time.monotonic())
        for self._last_owner, fields in streams[0][1] if streams else ():
            if found := _decoded(fields.get(b"home", b""), tuple[str, Owner]):
                self._owners.remember(*found)

    def _own_report(self, now: float) -> bytes:
        busy = (each for each in engines_of(self._fleet.pods.values()) if each.in_flight)
        loads = [
            (each.name, each.dp_rank, each.in_flight, each.context_tokens, int(each.backlog(now)))
            for each in busy
        ]
        return msgspec.msgpack.encode(_Report(next(self._sequence), loads))

    def _take_reports(self, reports: dict[bytes, bytes], now: float) -> None:
        known, self._others = self._others, {}
        for name, data in reports.items():
            if name != self._name and (report := _decoded(data, _Report)):
                is_same = name in known and known[name].report.sequence == report.sequence
                self._others[name] = known[name] if is_same else _Other(report, now)

    def _share_load(self, now: float) -> None:
        sums: dict[Engine, list[int]] = {engine: [0, 0, 0] for engine in self._loaded}
        for other in self._others.values():
            for name, dp_rank, *load in other.report.loads:
                pod = self._fleet.pods.get(str(name))
                if pod and (engine := pod.engines.get(int(dp_rank))):
                    before = sums.get(engine, [0, 0, 0])
                    sums[engine] = [a + int(b) for a, b in zip(before, load, strict=True)]
        for engine, (requests, tokens, backlog) in sums.items():
            engine.share(requests, tokens, backlog)
        self._loaded = {engine for engine, load in sums.items() if any(load)}

    def _report(self, problem: str | None) -> None:
        if problem and not self._has_warned:
            log.warning("carrying on without the other replicas: %s", problem)
        elif self._problem and not problem:
            log.info("sharing load with the other replicas")
        self._problem, self._has_warned = problem, problem is not None


def _decoded(data: bytes, shape: Any) -> Any:
    """The decoded value, or None if something else has written it."""
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except (msgspec.DecodeError, ValueError):
        return None
