"""Prefill on one pod and decode on another, by vLLM's `kv_transfer_params`.

Whatever goes wrong with the prefill, the request is still whole, and a decode pod serves it alone.
"""

import asyncio
import json
import time

import msgspec
from starlette.types import Scope

from ..engines.failures import Failure, failure_of
from ..fleet.eligibility import eligible
from ..net import relay
from ..net.bodies import INLINE_BYTES
from ..net.errors import ApiError
from ..net.upstream import HttpError, OutOfResources, Unreachable
from ..routing.router import Routing
from ..scheduling.scheduler import Target
from ..telemetry.telemetry import warn
from .request import Job
from .response_reader import Witness

MAX_REPLY_BYTES = 64 << 20  # it may list the prompt's tokens
_NOT_IN_A_PREFILL = ("stream_options", "min_tokens", "max_completion_tokens", "background")


class _Prefilled(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


async def prefill_elsewhere(routing: Routing, scope: Scope) -> None:
    """Sets the job's `handed_over`, if that is worth it and works."""
    job, decision, fleet = routing.job, routing.decision, routing.gateway.fleet

    def prefillers() -> list[Target]:
        pods = fleet.roster(job.model or "").prefillers
        return eligible((pod for pod in pods if pod.max_model_len >= job.context), time.monotonic())

    if not _is_worth_it(routing):
        return
    try:
        is_small = len(job.body) < INLINE_BYTES
        body = _prefill_body(job) if is_small else await asyncio.to_thread(_prefill_body, job)
    except RecursionError:  # it only just passed, with less on the stack
        return
    ticket = routing.ticket(prefillers)
    ticket.streams = True  # as a first token would, its reply marks the prefill's end
    try:
        offer = await routing.book(ticket)
        prefill, decision.prefill_pod = _Prefill(routing, ticket, offer), offer.target.name
        try:
            result = await prefill.call(scope, body)
        except asyncio.CancelledError:
            prefill.was_abandoned = True
            raise
        finally:
            prefill.close()
            decision.status = None
        if isinstance(result, Failure):
            routing.attempts.add(offer.target, result, is_retried=False)
            raise HttpError(result.cause)
        routing.gateway.dispatcher.first_token(ticket)
        job.handed_over = _with_params(job.body, result)
        routing.attempts.prefilled_on = offer.target
    except ApiError as error:
        if error.status != 503:  # which says that the last prefill pod has just gone
            raise
    except HttpError as error:
        decision.error = "prefill_failed"
        warn(decision, f"pod {decision.prefill_pod}: no prefill, so a decode pod does it: {error}")
    finally:
        routing.finish(ticket)


def _is_worth_it(routing: Routing) -> bool:
    """Not if the pod that would serve it whole has little to compute."""
    job, gateway = routing.job, routing.gateway
    if job.home or not (targets := routing.targets()):
        return False
    demand, prices = gateway.policy.quote(targets, job.rendering.prompts, time.monotonic())
    cached = demand.offer_at(prices, prices.cheapest({})).hit_tokens
    uncached = (demand.prompt_tokens or job.guessed_tokens) - cached
    return uncached > gateway.settings.local_prefill_tokens


def _prefill_body(job: Job) -> bytes:
    fields = {k: v for k, v in json.loads(job.body).items() if k not in _NOT_IN_A_PREFILL}
    fields |= (
        {"max_output_tokens": 1, "store": False} if job.api == "responses" else {"max_tokens": 1}
    )
    fields |= {"stream": False, "kv_transfer_params": {"do_remote_decode": True}}
    return json.dumps(fields).encode()


class _Prefill(Witness):
    _deadline: asyncio.Timeout | None = None
    _ended_for = Failure("timeout", "it did not answer")

    async def call(self, scope: Scope, body: bytes) -> bytes | Failure:
        """The pod's `kv_transfer_params`, as it spelled them."""
        own = (b"content-type", b"accept-encoding")
        headers = [h for h in relay.headers_for_pod(scope, self.rank_header) if h[0] not in own]
        request = self._pod.config.url or "", scope["path"], None, MAX_REPLY_BYTES, body, headers
        try:
            async with asyncio.timeout(self._gateway.settings.reply_timeout_s) as self._deadline:
                self._health.give_ups.add(self._give_up)
                status, page = await self._gateway.pool.fetch(*request)
        except TimeoutError:
            return self._ended_for
        except Unreachable as error:
            self._pod.eject(str(error))
            return Failure("unreachable", str(error))
        except OutOfResources:
            raise
        except HttpError as error:
            return Failure("no_reply", str(error))
        finally:
            self._deadline = None
            self._health.give_ups.discard(self._give_up)
        if status != 200:
            return failure_of(status) or Failure("bad_request", f"it answered {status}")
        try:
            params = bytes(msgspec.json.decode(page, type=_Prefilled).kv_transfer_params)
        except (msgspec.DecodeError, RecursionError):
            params = b""
        if not params.startswith(b"{"):
            lack = "it gave no kv_transfer_params; does it have a --kv-transfer-config?"
            return Failure("handover", lack)
        self.begin(status)
        self.on_chunk(page)
        self.usage.end()
        return params

    def move(self, failure: Failure, *, may_fail: bool = True) -> None:
        self._ended_for = failure
        self._give_up()

    def _give_up(self) -> None:
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)


def _with_params(body: bytes, params: bytes) -> bytes:
    """All else keeps its spelling."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    head = body[: body.rindex(b"}")]
    comma = b"" if head.rstrip().endswith(b"{") else b","
    return b'%b%b"kv_transfer_params":%b}' % (head, comma, params)
