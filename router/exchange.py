"""One request's attempts: wait for a pod, relay, and try another if no byte came back."""

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .client import UnlessClientLeaves
from .errors import ApiError
from .handover import prefill_elsewhere
from .job import Job
from .monitor import warn
from .reply import Reply
from .routing import Routing
from .upstream import NoReply, Unreachable

if TYPE_CHECKING:
    from .gateway import Gateway

ATTEMPTS = 3  # that reach a pod; few, in case it is the request that brings pods down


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
                        pass
        except ApiError as error:
            await error.response()(scope, receive, send)


async def _attempt(routing: Routing, scope: Scope, send: Send) -> bool:
    """False if another is in order."""
    ticket, pool = routing.ticket(), routing.gateway.pool
    try:
        offer = await routing.book(ticket)
        pod, reply = offer.target.owner, Reply(routing, ticket, offer)
        try:
            kept = None if routing.silent else pool.kept(pod.config.url)
            connection = kept or await pool.connect(pod.config.url)
            try:
                await reply.relay(connection, scope, send)
            finally:
                pool.release(connection)
            return True
        except Unreachable as error:
            pod.health.request_failed(time.monotonic())
            pod.eject(str(error))
            routing.unreachable.append(pod)
        except NoReply as error:
            warn(routing.decision, last := f"pod {pod.name}: a request got no reply ({error})")
            routing.silent.append(pod)
            if len(routing.silent) == ATTEMPTS:
                raise ApiError(502, f"{ATTEMPTS} attempts have failed; {last}") from None
            routing.job.handed_over = None  # that pod may have taken the blocks
        finally:
            reply.close()
        return False
    finally:
        routing.finish(ticket)
