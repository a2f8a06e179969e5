"""Tenants' limits over a link: a worker's end, and then the main process's, which counts them."""

import itertools
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from ..net.errors import ApiError
from ..tenants.quotas import Limits, Quotas, Reservation, Standing
from .link import Link

T = TypeVar("T")


class RemoteQuotas:
    """A `Limiter`."""

    def __init__(self, link: Link) -> None:
        self._link, self._numbers = link, itertools.count()

    async def check(self, tenant: str, limits: Limits, path: str) -> None:
        if any(limits):
            await self._link.ask("check_quota", tenant, tuple(limits), path)

    async def reserve(self, tenant: str, limits: Limits, tokens: int, path: str) -> Reservation:
        number = next(self._numbers)
        try:
            standing = await self._link.ask("reserve", number, tenant, tuple(limits), tokens, path)
        except BaseException:  # the answer may have been on its way
            self._link.tell("settle", number, 0)
            raise
        return Reservation(tenant, number, limits, tokens, Standing(*standing), self._settle)

    def _settle(self, reservation: Reservation, used_tokens: int) -> None:
        self._link.tell("settle", reservation.number, used_tokens)


class QuotaService:
    """Serves one worker, and knows its reservations, so that they can be settled if it dies."""

    def __init__(self, link: Link, quotas: Quotas, catch_up: Callable[[], Awaitable[None]]) -> None:
        """`catch_up` returns once all that the workers have said so far has been heard."""
        self._quotas, self._catch_up = quotas, catch_up
        self._open: dict[int, Reservation] = {}
        link.handlers |= {"check_quota": self._check, "reserve": self._reserve}
        link.handlers["settle"] = self._settle

    def close(self) -> None:
        """What a lost request has used is unknown, so it pays for its prompt."""
        for number, reservation in list(self._open.items()):
            self._settle(number, reservation.tokens)

    async def _check(self, tenant: str, limits: tuple[Any, ...], path: str) -> None:
        await self._twice(partial(self._quotas.check, tenant, Limits(*limits), path))

    async def _reserve(
        self, number: int, tenant: str, limits: tuple[Any, ...], tokens: int, path: str
    ) -> tuple[float, ...]:
        reserve = partial(self._quotas.reserve, tenant, Limits(*limits), tokens, path)
        reservation = self._open[number] = await self._twice(reserve)
        return tuple(reservation.standing)

    def _settle(self, number: int, used_tokens: int) -> None:
        if reservation := self._open.pop(number, None):
            reservation.settle(used_tokens)

    async def _twice(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """A client may have a reply whose worker has yet to say so, and be back through another."""
        try:
            return await attempt()
        except ApiError:
            await self._catch_up()
        return await attempt()
