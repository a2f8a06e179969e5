"""Letting a browser read kvfold's own replies, where the pods would let it read theirs."""

import asyncio
import contextlib
import random
import time

from starlette.responses import Response
from starlette.types import Scope

from ..engines.client import EngineClient, PodError
from ..fleet.interface import FleetView
from ..net.errors import ApiError
from ..net.upstream import ConnectionPool, Headers

TTL_S = 10.0  # of the pods' answers
MAX_ORIGINS = 256  # that are asked about in that time
_ALLOWING = (b"access-control-allow-origin", b"access-control-allow-credentials")


class Cors:
    def __init__(self, fleet: FleetView, pool: ConnectionPool) -> None:
        self._fleet, self._pool = fleet, pool
        self._answers: dict[bytes, asyncio.Task[Headers]] = {}
        self._until = 0.0

    async def refusal(self, error: ApiError, scope: Scope) -> Response:
        """kvfold's own error on a route of the pods', in that API's shape."""
        response = error.response(scope["path"])
        response.raw_headers += await self.headers_for(scope)
        return response

    async def headers_for(self, scope: Scope) -> Headers:
        origin = dict(scope["headers"]).get(b"origin")
        if origin is None or len(origin) > 300:
            return []
        if time.monotonic() > self._until:
            self._answers, self._until = {}, time.monotonic() + TTL_S
        if origin not in self._answers:
            if len(self._answers) >= MAX_ORIGINS or not (pods := self._fleet.addresses()):
                return []
            client = EngineClient(self._pool, random.choice(pods).url, None)
            self._answers[origin] = asyncio.create_task(_ask(client, origin))
        return await asyncio.shield(self._answers[origin])


async def _ask(client: EngineClient, origin: bytes) -> Headers:
    with contextlib.suppress(PodError):
        allowing = [each for each in await client.preflight(origin) if each[0] in _ALLOWING]
        return [*allowing, (b"vary", b"Origin")]
    return []
