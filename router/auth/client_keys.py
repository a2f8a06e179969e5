"""Whether the pods would take a client's key, found out before its request costs anything.

kvfold keeps no list of keys. It shows a new one to a few pods, and remembers their answer.
"""

import asyncio
import contextlib
import hashlib
import random
import secrets
import time
from collections import OrderedDict
from typing import NamedTuple

from starlette.types import Scope

from ..engines.client import EngineClient, PodError
from ..engines.models import PodAddress
from ..fleet.fleet import no_healthy_pod
from ..fleet.interface import FleetView
from ..net.errors import ApiError
from ..net.relay import KEY_HEADERS
from ..net.upstream import ConnectionPool, Headers

PODS_ASKED = 4
MAX_ASKING = 32  # keys at once
ACCEPTED_S = 10.0  # after which the pods are asked again, while requests go on
REFUSED_S = 1.0
MAX_REMEMBERED = 10_000  # of each sort, so that wrong keys cannot push out right ones


class Verdict(NamedTuple):
    is_accepted: bool | None  # None if no pod answered
    only: frozenset[str] | None = None  # the pods that take a key which most pods refuse
    refusing: set[str] | None = None  # requests add to it, if the key is not the fleet's own
    accepted_by: PodAddress | None = None  # to be asked again
    until: float = 0.0


_ACCEPTED, _REFUSED = Verdict(True), Verdict(False)
_Question = tuple[bytes, str | None]  # a key's hash, and a base model


class ClientKeys:
    def __init__(self, fleet: FleetView, pool: ConnectionPool) -> None:
        self._fleet, self._pool = fleet, pool
        self._accepted: OrderedDict[_Question, Verdict] = OrderedDict()
        self._refused: OrderedDict[_Question, Verdict] = OrderedDict()
        self._asking: dict[_Question, asyncio.Task[Verdict]] = {}
        self._turns = asyncio.Semaphore(MAX_ASKING)

    def are_needed(self) -> bool:
        return bool(self._fleet.by_key())

    async def admit(self, scope: Scope) -> None:
        """Raise `ApiError` unless some model takes the key. Call it before reading the body."""
        key, models = _key_in(scope), self._fleet.by_key()
        known = (self._known(key, model) for model in models)
        if not any(verdict and verdict.is_accepted for verdict in known):
            await self.models_for(scope)

    async def check(self, scope: Scope, model: str | None) -> Verdict:
        """Raises `ApiError` unless the pods of that base model take the key."""
        verdict = await self._verdict(_key_in(scope), model)
        if not verdict.is_accepted:
            raise _refusal([verdict])
        return verdict

    async def models_for(self, scope: Scope) -> set[str | None]:
        """The base models whose pods take the key. Raises `ApiError` if there is none."""
        key, models = _key_in(scope), list(self._fleet.by_key())
        verdicts = await asyncio.gather(*(self._verdict(key, model) for model in models))
        accepted = {model for model, each in zip(models, verdicts, strict=True) if each.is_accepted}
        if models and not accepted:
            raise _refusal(verdicts)
        return accepted

    async def pods_for(self, scope: Scope) -> frozenset[str]:
        """The names of the pods of those models."""
        groups, models = self._fleet.by_key(), await self.models_for(scope)
        return frozenset(name for model in models for name in groups[model].names)

    def close(self) -> None:
        for task in self._asking.values():
            task.cancel()

    async def _verdict(self, key: Headers, model: str | None) -> Verdict:
        return self._known(key, model) or await asyncio.shield(self._ask_once(key, model))

    def _known(self, key: Headers, model: str | None) -> Verdict | None:
        """The remembered verdict on the key, or None if the pods must be asked first."""
        group = self._fleet.by_key().get(model)
        if group is None or not group.keyed:
            return _ACCEPTED
        if not key:
            return Verdict(True, _names(group.keyless)) if group.keyless else _REFUSED
        name, value = key[0]
        if name == b"authorization" and group.key and secrets.compare_digest(value, group.key):
            return _ACCEPTED
        question, now = (_hash(key), model), time.monotonic()
        if accepted := self._accepted.get(question):
            if now > accepted.until:
                self._ask_once(key, model)
            return accepted
        refused = self._refused.get(question)
        return refused if refused and now < refused.until else None

    def _ask_once(self, key: Headers, model: str | None) -> asyncio.Task[Verdict]:
        question = _hash(key), model
        if question not in self._asking:
            task = self._asking[question] = asyncio.create_task(self._ask(key, question))
            task.add_done_callback(lambda _: self._asking.pop(question))
        return self._asking[question]

    async def _ask(self, key: Headers, question: _Question) -> Verdict:
        async with self._turns:
            verdict = await self._poll(
                key, question[1], self._accepted.get(question, _ACCEPTED).accepted_by
            )
        if verdict.is_accepted is None:
            verdict = self._accepted.get(question, verdict)
        self._accepted.pop(question, None)
        self._refused.pop(question, None)
        kept, ttl_s = (
            (self._accepted, ACCEPTED_S) if verdict.is_accepted else (self._refused, REFUSED_S)
        )
        kept[question] = verdict._replace(until=time.monotonic() + ttl_s)
        if len(kept) > MAX_REMEMBERED:
            kept.popitem(last=False)
        return verdict

    async def _poll(
        self, key: Headers, model: str | None, accepted_by: PodAddress | None
    ) -> Verdict:
        group = self._fleet.by_key().get(model)
        if group is None:
            return Verdict(None)
        up = group.askable
        pods = random.sample(up, min(len(up), PODS_ASKED))
        if accepted_by in up and accepted_by not in pods:
            pods[0] = accepted_by
        accepting, refusing = list(group.keyless), list[PodAddress]()

        async def ask(pod: PodAddress) -> None:
            client = EngineClient(self._pool, pod.url, None)
            with contextlib.suppress(PodError):
                (accepting if await client.takes_key(key) else refusing).append(pod)

        waiting = {asyncio.create_task(ask(pod)) for pod in pods}
        try:
            # Once half have accepted it, the others' answers change nothing.
            while waiting and len(accepting) < len(refusing) + len(waiting):
                _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in waiting:
                task.cancel()
        return _tally(accepting, refusing)


def _tally(accepting: list[PodAddress], refusing: list[PodAddress]) -> Verdict:
    """The verdict, taking the pods that were not asked to be like most of those that were."""
    if not accepting:
        return _REFUSED if refusing else Verdict(None)
    only = _names(accepting) if len(refusing) > len(accepting) else None
    return Verdict(True, only, set(_names(refusing)), accepting[-1])


def _names(pods: list[PodAddress]) -> frozenset[str]:
    return frozenset(pod.name for pod in pods)


def _key_in(scope: Scope) -> Headers:
    return [header for header in scope["headers"] if header[0] in KEY_HEADERS]


def _hash(key: Headers) -> bytes:
    return hashlib.blake2b(b"\n".join(map(b":".join, key)), digest_size=16).digest()


def _refusal(verdicts: list[Verdict]) -> ApiError:
    if any(verdict.is_accepted is None for verdict in verdicts):
        return no_healthy_pod()
    return ApiError(401, "the pods need their API key, as a bearer token", "invalid_api_key")
