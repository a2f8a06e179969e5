"""One request's attempts: wait for a pod, relay, and try another if no byte came back."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from . import proxy
from .audit import Audit
from .errors import ApiError
from .fleet import no_healthy_pod, preferred_targets
from .homes import Home
from .pod import Pod
from .policy import Offer, Target, Ticket
from .prompt import Api
from .renderer import Rendering
from .upstream import BrokenReply, HttpError, NoReply, Unreachable
from .usage import UsageReader, shows_a_token

if TYPE_CHECKING:
    from .gateway import Gateway

log = logging.getLogger(__name__)

ATTEMPTS = 3  # that reach a pod; few, in case it is the request that brings pods down


@dataclass
class Job:
    """What is kept of a request while it is served."""

    body: bytes = b""
    model: str | None = None  # None if any pod will do
    api: Api | None = None  # None if it goes by load alone
    rendering: Rendering = field(default_factory=Rendering)
    guessed_tokens: int = 0
    priority: int = 0
    streams: bool = False
    reports_hit: bool = False  # its reply's `cached_tokens` can be held against the prediction
    home: Home | None = None  # the only pod that can serve it
    chosen_id: object = None  # for its response


class Exchange(Response):
    """A response that a pod has yet to make."""

    def __init__(self, gateway: "Gateway", job: Job) -> None:
        self.background = None  # all else of a `Response` goes unused
        self._gateway = gateway
        self._job = job
        self._silent: list[Pod] = []
        self._unreachable: list[Pod] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with proxy.UnlessClientLeaves(receive):
                while not await self._attempt(scope, send):
                    pass
        except ApiError as error:
            await error.response()(scope, receive, send)

    async def _attempt(self, scope: Scope, send: Send) -> bool:
        """False if another is in order."""
        ticket, dispatcher = self._ticket(), self._gateway.dispatcher
        try:
            if (offer := await dispatcher.book(ticket)) is None:
                raise no_healthy_pod()
            pod = offer.target.owner
            try:
                reply = _Reply(self._gateway, self._job, ticket, offer)
                await reply.relay(scope, send, is_retry=bool(self._silent))
                return True
            except Unreachable as error:
                pod.eject(str(error))
                self._unreachable.append(pod)
            except NoReply as error:
                log.warning(last := f"pod {pod.name}: a request got no reply ({error})")
                self._silent.append(pod)
                if len(self._silent) == ATTEMPTS:
                    raise ApiError(502, f"{ATTEMPTS} attempts have failed; {last}") from None
            return False
        finally:
            dispatcher.finish(ticket)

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


class _Reply:
    """One pod's reply on its way to the client, and what it shows in passing."""

    def __init__(self, gateway: "Gateway", job: Job, ticket: Ticket, offer: Offer) -> None:
        self._gateway, self._job, self._ticket, self._offer = gateway, job, ticket, offer
        self._pod: Pod = offer.target.owner
        self._usage = UsageReader()
        self._status = 0
        self._deadline = asyncio.timeout(gateway.settings.reply_timeout_s)
        self._is_given_up = self._has_body = False
        self._is_routine = False  # only its usage is still looked for
        self._watch_for_id: Callable[[bytes], bool] | None = None
        if job.api == "responses":
            home = Home(self._pod.name, offer.target.dp_rank)
            self._watch_for_id = gateway.homes.watcher(home, job.chosen_id)

    async def relay(self, scope: Scope, send: Send, *, is_retry: bool) -> None:
        """Raises `NoReply` if another attempt is in order."""
        pod, gateway, job, offer = self._pod, self._gateway, self._job, self._offer
        prompts, rank = job.rendering.prompts, offer.target.dp_rank
        audit = (pod.audits.get(rank) if job.api else None) or Audit(pod.name)
        predicted = offer.hit_tokens if job.reports_hit and len(prompts) == 1 else None
        case = audit.open(job.body, prompts, self._ticket.prompt_tokens, predicted)
        try:
            async with self._deadline:
                pod.health.give_ups.add(self._give_up)
                await proxy.relay(
                    gateway.pool,
                    pod.config.url or "",
                    scope,
                    job.body,
                    send,
                    may_reuse=not is_retry,
                    dp_rank=rank if len(pod.targets) > 1 else None,
                    reply_headers=[
                        (b"x-kvfold-pod", proxy.quoted(pod.name, ":/[]@")),
                        (b"x-kvfold-hit-tokens", b"%d" % offer.hit_tokens),
                    ],
                    listener=self,
                )
        except (HttpError, TimeoutError) as error:
            pod.health.request_failed(time.monotonic())
            self._after_failure(error)
        except asyncio.CancelledError:
            if self._has_body and not self._is_given_up:  # many clients leave at [DONE]
                pod.note_status(self._status)
            raise
        else:
            self._usage.end()
            pod.note_status(self._status)
        finally:
            pod.health.give_ups.discard(self._give_up)
            usage = self._usage.usage()
            audit.close(case, usage, time.monotonic())
            if usage and usage.prompt_tokens and job.reports_hit:
                gateway.renderer.confirm(job.rendering, usage.prompt_tokens)

    def on_status(self, status: int) -> None:
        self._status = status

    def on_chunk(self, chunk: bytes) -> None:
        self._pod.health.was_heard = True
        self._usage.feed(self._status, chunk)
        if self._is_routine:
            return
        if not (self._has_body or self._is_given_up or self._deadline.expired()):
            self._deadline.reschedule(None)
            self._has_body = True
        if self._status >= 300:
            return
        if self._watch_for_id and self._watch_for_id(chunk):
            self._watch_for_id = None
        if self._job.streams and self._ticket.is_prefilling:
            if shows_a_token(chunk, self._job.api):
                self._gateway.dispatcher.first_token(self._ticket)
        else:
            self._is_routine = self._watch_for_id is None

    def _give_up(self) -> None:
        if not self._deadline.expired():
            self._is_given_up = True
            self._deadline.reschedule(0)

    def _after_failure(self, error: Exception) -> None:
        name, seconds = self._pod.name, self._gateway.settings.reply_timeout_s
        if self._status:  # the client's connection now ends without a clean finish
            log.warning("pod %s: a reply broke off (%s)", name, str(error) or "nothing more came")
            return
        if isinstance(error, NoReply):
            raise error
        if self._is_given_up:
            raise NoReply("the pod is frozen")
        if isinstance(error, BrokenReply):
            status, cause = 502, f"a reply cannot be passed on ({error})"
        else:
            status, cause = 504, f"nothing came in {seconds:g} s; see the setting `reply_timeout_s`"
        log.warning("pod %s: %s", name, cause)
        raise ApiError(status, f"pod {name}: {cause}")
