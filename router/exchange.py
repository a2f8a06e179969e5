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
from .client import UnlessClientLeaves
from .errors import ApiError
from .fleet import no_healthy_pod, preferred_targets
from .homes import Home
from .pod import Pod
from .policy import Offer, Target, Ticket
from .prompt import Api
from .renderer import Rendering
from .upstream import Connection, HttpError, LateReply, NoReply, Unreachable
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
            with UnlessClientLeaves(scope, receive):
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
            pod, pool = offer.target.owner, self._gateway.pool
            try:
                kept = None if self._silent else pool.kept(pod.config.url)
                connection = kept or await pool.connect(pod.config.url)
                try:
                    await _Reply(self._gateway, self._job, ticket, connection).relay(
                        offer, scope, send
                    )
                finally:
                    pool.release(connection)
                return True
            except Unreachable as error:
                pod.health.request_failed(time.monotonic())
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

    def __init__(self, gateway: "Gateway", job: Job, ticket: Ticket, reply: Connection) -> None:
        self._gateway, self._job, self._ticket, self._reply = gateway, job, ticket, reply
        self._usage = UsageReader()
        self._is_routine = False  # only its usage is still looked for
        self._watch_for_id: Callable[[bytes], bool] | None = None

    async def relay(self, offer: Offer, scope: Scope, send: Send) -> None:
        """Raises `NoReply` if another attempt is in order."""
        gateway, job, pod, rank = self._gateway, self._job, offer.target.owner, offer.target.dp_rank
        self._health = health = pod.health
        if job.api == "responses":
            self._watch_for_id = gateway.homes.watcher(Home(pod.name, rank), job.chosen_id)
        prompts = job.rendering.prompts
        audit = (pod.audits.get(rank) if job.api else None) or Audit(pod.name)
        predicted = offer.hit_tokens if job.reports_hit and len(prompts) == 1 else None
        case = audit.open(job.body, prompts, self._ticket.prompt_tokens, predicted)
        headers = [
            (b"x-kvfold-pod", proxy.quoted(pod.name, ":/[]@")),
            (b"x-kvfold-hit-tokens", b"%d" % offer.hit_tokens),
        ]
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(gateway.settings.reply_timeout_s, self._time_out)
        health.give_ups.add(self._give_up)
        try:
            proxy.send_request(self._reply, scope, job.body, rank if len(pod.targets) > 1 else None)
            await proxy.relay_reply(self._reply, send, headers, self._on_chunk)
        except HttpError as error:
            health.request_failed(time.monotonic())
            self._after_failure(pod.name, error)
        except asyncio.CancelledError:
            if self._deadline.cancelled():  # its body has begun; many clients leave at [DONE]
                pod.note_status(self._reply.status)
            raise
        else:
            self._usage.end()
            pod.note_status(self._reply.status)
        finally:
            self._deadline.cancel()
            health.give_ups.discard(self._give_up)
            usage = self._usage.usage()
            audit.close(case, usage, time.monotonic())
            if usage and usage.prompt_tokens and job.reports_hit:
                gateway.renderer.confirm(job.rendering, usage.prompt_tokens)

    def _on_chunk(self, chunk: bytes) -> None:
        self._health.was_heard = True
        self._usage.feed(self._reply.status, chunk)
        if self._is_routine:
            return
        self._deadline.cancel()
        if self._reply.status >= 300:
            return
        if self._watch_for_id and self._watch_for_id(chunk):
            self._watch_for_id = None
        if self._job.streams and self._ticket.is_prefilling:
            if shows_a_token(chunk, self._job.api):
                self._gateway.dispatcher.first_token(self._ticket)
        else:
            self._is_routine = self._watch_for_id is None

    def _time_out(self) -> None:
        seconds = self._gateway.settings.reply_timeout_s
        cause = f"nothing came in {seconds:g} s; see the setting `reply_timeout_s`"
        self._reply.fail(cause, LateReply)

    def _give_up(self) -> None:
        self._reply.fail("the pod is frozen")

    def _after_failure(self, name: str, error: HttpError) -> None:
        if self._reply.status:  # the client's connection now ends without a clean finish
            log.warning("pod %s: a reply broke off (%s)", name, error)
            return
        if isinstance(error, NoReply):
            raise error
        is_late = isinstance(error, LateReply)
        cause = str(error) if is_late else f"a reply cannot be passed on ({error})"
        log.warning("pod %s: %s", name, cause)
        raise ApiError(504 if is_late else 502, f"pod {name}: {cause}")
