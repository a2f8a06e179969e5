"""One request's attempts: wait for a pod, relay, and try another if no byte came back."""

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .activity import Why
from .client import UnlessClientLeaves
from .errors import ApiError
from .fleet import no_healthy_pod, preferred_targets
from .job import Job
from .monitor import warn
from .pod import Pod
from .policy import Offer, Target, Ticket
from .reply import Reply
from .upstream import NoReply, Unreachable

if TYPE_CHECKING:
    from .gateway import Gateway

ATTEMPTS = 3  # that reach a pod; few, in case it is the request that brings pods down
CLIENT_LEFT = 499  # as nginx logs it


class Exchange(Response):
    """A response that a pod has yet to make."""

    def __init__(self, gateway: "Gateway", prepare: Callable[[], Awaitable[Job]]) -> None:
        self.background = None  # all else of a `Response` goes unused
        self._gateway = gateway
        self._prepare = prepare
        self._silent: list[Pod] = []
        self._unreachable: list[Pod] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        monitor, could_hit = self._gateway.monitor, False
        self._gateway.check_may_change()
        self._decision = decision = monitor.begin(scope)
        try:
            self._job = await self._prepare()
            could_hit = self._job.api is not None
            with UnlessClientLeaves(scope, receive):
                while not await self._attempt(scope, send):
                    pass
        except ApiError as error:
            decision.status, decision.error = error.status, error.code
            response = error.response()
            response.headers["x-kvfold-request-id"] = decision.id
            await response(scope, receive, send)
        except Exception:
            decision.status, decision.error = 500, "internal"
            raise
        finally:
            decision.status = decision.status or CLIENT_LEFT
            monitor.conclude(decision, could_hit=could_hit)

    async def _attempt(self, scope: Scope, send: Send) -> bool:
        """False if another is in order."""
        ticket, dispatcher = self._ticket(), self._gateway.dispatcher
        try:
            if (offer := await dispatcher.book(ticket)) is None:
                raise no_healthy_pod()
            pod, pool = offer.target.owner, self._gateway.pool
            self._note(ticket, offer)
            reply = Reply(self._gateway, self._job, ticket, offer, self._decision)
            try:
                kept = None if self._silent else pool.kept(pod.config.url)
                connection = kept or await pool.connect(pod.config.url)
                try:
                    await reply.relay(connection, scope, send)
                finally:
                    pool.release(connection)
                return True
            except Unreachable as error:
                pod.health.request_failed(time.monotonic())
                pod.eject(str(error))
                self._unreachable.append(pod)
            except NoReply as error:
                warn(self._decision, last := f"pod {pod.name}: a request got no reply ({error})")
                self._silent.append(pod)
                if len(self._silent) == ATTEMPTS:
                    raise ApiError(502, f"{ATTEMPTS} attempts have failed; {last}") from None
            finally:
                reply.record_result()
            return False
        finally:
            self._decision.hold_s += ticket.held_s
            dispatcher.finish(ticket)

    def _note(self, ticket: Ticket, offer: Offer) -> None:
        decision, job, target = self._decision, self._job, offer.target
        if decision.routing_s is None:
            decision.routing_s = time.monotonic() - job.received_at - ticket.held_s
        decision.model, decision.pod, decision.dp_rank = target.model, target.name, target.dp_rank
        decision.prompt_tokens, decision.cost = ticket.prompt_tokens, offer.cost
        decision.available_tokens = decision.predicted_tokens = offer.hit_tokens
        decision.available_on = None
        for cache, hit in ticket.hits.items() if ticket.longest_hit > offer.hit_tokens else ():
            if cache and hit.hit_tokens > decision.available_tokens:
                pod = self._gateway.fleet.pods.get(cache.name)
                if pod and pod.healthy and pod.config.url:
                    decision.available_tokens, decision.available_on = hit.hit_tokens, pod.name
        decision.reason = self._reason()
        decision.fallback = job.rendering.error.reason if job.rendering.error else None

    def _reason(self) -> Why:
        if self._silent or self._unreachable:
            return "retry"
        if self._job.home:
            return "home"
        if not self._job.rendering.prompts:
            return "conversation" if self._job.rendering.conversation else "no_tokens"
        return self._decision.reason_by_hits()

    def _ticket(self) -> Ticket:
        job = self._job
        return Ticket(
            job.rendering.prompts,
            self._targets,
            guessed_tokens=job.guessed_tokens,
            conversation=job.rendering.conversation,
            priority=job.priority,
            streams=job.streams,
            may_wait=job.api is not None and not (self._silent or self._unreachable),
        )

    def _targets(self) -> list[Target]:
        home, now = self._job.home, time.monotonic()
        if self._job.model is not None and not (home or self._silent or self._unreachable):
            return self._gateway.fleet.roster(self._job.model).preferred
        pods = [
            pod
            for pod in self._gateway.fleet.usable(self._job.model)
            if pod not in self._unreachable and (home is None or pod.name == home.pod)
        ]
        # A silent pod again, if need be: it may only have closed an idle connection.
        pods = [pod for pod in pods if pod not in self._silent] or pods
        targets = preferred_targets(pods, now)
        at_home = [target for target in targets if target.dp_rank == home.dp_rank] if home else []
        return at_home or targets
