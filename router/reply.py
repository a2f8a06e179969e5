"""One pod's reply on its way to the client, and what it shows in passing."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from starlette.types import Scope, Send

from ..decoder.records import Routed
from . import proxy
from .activity import Decision
from .audit import Audit
from .errors import ApiError
from .homes import Home
from .job import Job
from .monitor import warn
from .policy import Offer, Ticket
from .upstream import Connection, HttpError, LateReply, NoReply
from .usage import Usage, UsageReader, shows_a_token

if TYPE_CHECKING:
    from .gateway import Gateway


class Reply:
    def __init__(
        self, gateway: "Gateway", job: Job, ticket: Ticket, offer: Offer, decision: Decision
    ) -> None:
        self._gateway, self._job, self._ticket, self._offer = gateway, job, ticket, offer
        self._decision = decision
        self._served: Usage | None = None
        self._query_ids: list[str] = []
        if gateway.monitor.recorder:  # now, before the index moves on
            target, prompts = offer.target, job.rendering.prompts
            hit = offer.hit_tokens if len(prompts) == 1 else None
            routed = Routed(target.name, target.dp_rank, hit)
            self._query_ids = gateway.monitor.record_queries(
                decision.id, target.model, prompts, routed
            )
        self._usage = UsageReader()
        self._is_routine = False  # only its usage is still looked for
        self._watch_for_id: Callable[[bytes], bool] | None = None

    def record_result(self) -> None:
        if self._query_ids:
            self._gateway.monitor.record_results(self._query_ids, self._decision, self._served)

    async def relay(self, reply: Connection, scope: Scope, send: Send) -> None:
        """Raises `NoReply` if another attempt is in order."""
        self._reply, offer, decision = reply, self._offer, self._decision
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
            (b"x-kvfold-request-id", decision.id.encode()),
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
            usage = self._served = self._usage.usage()
            cached = audit.close(case, usage, time.monotonic())
            decision.status = reply.status or None
            decision.delivered_tokens = cached if job.reports_hit and len(prompts) < 2 else None
            if usage and usage.prompt_tokens and job.reports_hit:
                decision.prompt_tokens = usage.prompt_tokens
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
        if self._job.streams and self._decision.ttft_s is None:
            if shows_a_token(chunk, self._job.api):
                self._decision.ttft_s = time.monotonic() - self._job.received_at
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
            self._decision.error = "broke_off"
            warn(self._decision, f"pod {name}: a reply broke off ({error})")
            return
        if isinstance(error, NoReply):
            raise error
        is_late = isinstance(error, LateReply)
        cause = str(error) if is_late else f"a reply cannot be passed on ({error})"
        warn(self._decision, f"pod {name}: {cause}")
        raise ApiError(504 if is_late else 502, f"pod {name}: {cause}")
