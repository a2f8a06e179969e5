"""One request's attempts: wait for a pod, relay, and try another until the client has a byte."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..engines.failures import Failure
from ..fleet.fleet import no_healthy_pod
from ..net.errors import ApiError
from ..net.upstream import OutOfResources, Unreachable
from ..net.uvicorn_adapter import UnlessClientLeaves
from ..routing.router import Routing
from ..telemetry.telemetry import warn
from .disaggregation import prefill_elsewhere
from .forward import Reply
from .request import Job

if TYPE_CHECKING:
    from ..app.gateway import Gateway


class Exchange(Response):
    """A response that a pod has yet to make."""

    def __init__(self, gateway: "Gateway", prepare: Callable[[], Awaitable[Job]]) -> None:
        self.background = None  # all else of a `Response` goes unused
        self._gateway = gateway
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        gateway.check_is_live()
        try:
            with Routing(gateway, gateway.monitor.begin(scope)) as routing:
                routing.job = await self._prepare()
                with UnlessClientLeaves(scope, receive):
                    if routing.job.may_hand_over:
                        await prefill_elsewhere(routing, scope)
                    while not await _attempt(routing, scope, send):
                        await routing.attempts.pause()
        except ApiError as error:
            await (await gateway.refusal(error, scope))(scope, receive, send)


async def _attempt(routing: Routing, scope: Scope, send: Send) -> bool:
    """False if another is in order."""
    ticket, pool = routing.ticket(), routing.gateway.pool
    try:
        offer = await routing.book(ticket)
        pod, reply = offer.target.owner, Reply(routing, ticket, offer)
        try:
            kept = None if routing.attempts.tried else pool.kept(pod.config.url)
            connection = kept or await pool.connect(pod.config.url)
            try:
                return await reply.relay(connection, scope, send)
            finally:
                pool.release(connection)
        except asyncio.CancelledError:
            reply.was_abandoned = True
            raise
        except Unreachable as error:
            pod.eject(str(error))
            if not routing.retry(offer.target, Failure("unreachable", str(error))):
                raise no_healthy_pod() from None
            return False
        except OutOfResources as error:
            warn(routing.decision, str(error))
            raise ApiError(503, str(error), "overloaded") from None
        finally:
            reply.close()
    finally:
        routing.finish(ticket)
