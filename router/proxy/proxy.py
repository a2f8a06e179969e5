"""`Proxy`: the whole flow of one request, whichever `Transport` carries its bytes."""

import asyncio
import time
from collections.abc import Callable

from starlette.requests import Request

from ..engines.failures import MAYBE_THE_CLIENTS, Failure
from ..fleet.fleet import no_healthy_pod
from ..fleet.response_owners import Owner, Owners, id_watcher
from ..net.errors import ApiError
from ..net.relay import quoted
from ..net.upstream import Headers, HttpError, OutOfResources
from ..rendering.renderer import Renderer
from ..routing.interface import Routing
from ..routing.messages import Abort, Outcome, Route, RouteRequest
from ..telemetry.decisions import CLIENT_LEFT
from ..telemetry.telemetry import Telemetry, warn
from .accounting import note_usage, tokens_used
from .disaggregation import prefill_body
from .intake import Intake
from .response_reader import ResponseReader
from .transport import Accepted, ClientLeft, Head, ProxiedRequest, Transport


class _NoResponse(Exception):
    def __init__(self, pod: str, failure: Failure) -> None:
        self.pod, self.failure = pod, failure


class Proxy:
    """Reads a request, asks the `Router` for a pod, and relays or retries it."""

    def __init__(
        self,
        intake: Intake,
        router: Routing,
        renderer: Renderer,
        owners: Owners,
        prefill_call: Callable[[bytes], Transport],
        telemetry: Telemetry,
    ) -> None:
        self._intake, self._router, self._renderer = intake, router, renderer
        self._owners, self._prefill_call, self._telemetry = owners, prefill_call, telemetry
        self._transports: dict[int, Transport] = {}  # of open attempts, by the request's number
        router.on_abort = self._abort

    async def handle(self, http: Request, accepted: Accepted, transport: Transport) -> None:
        """Serve one request. Raises `ApiError` if kvfold itself has to answer it."""
        decision = self._telemetry.begin(http.scope)
        routing = RouteRequest(decision.id, decision.number)
        request = ProxiedRequest(http.scope, decision, routing, transport.sees_reply)
        request.counts_usage = self._telemetry.counts_usage
        if tracer := self._telemetry.tracer:
            request.trace = tracer.begin(decision, http.scope["headers"], accepted.path)
        routing.trace_id = decision.trace_id
        try:
            await self._intake.read(http, accepted, request)
            with await transport.open(request):
                if request.may_disaggregate and await self._router.needs_prefill_pod(routing):
                    await self._prefill_elsewhere(request)
                await self._serve(request, transport)
        except ApiError as error:
            decision.status, decision.error, error.request_id = (
                error.status,
                error.code,
                decision.id,
            )
            raise
        except Exception:
            decision.status, decision.error = 500, "internal"
            raise
        finally:
            was_answered = bool(decision.status)
            decision.status = decision.status or CLIENT_LEFT
            self._router.close(routing, was_answered=was_answered)
            if request.received_at:
                decision.duration_s = time.monotonic() - request.received_at
            if request.reservation:
                request.reservation.settle(tokens_used(decision))
            if request.trace:
                request.trace.end()
            self._telemetry.conclude(decision, could_hit=request.routing.api is not None)

    async def _prefill_elsewhere(self, request: ProxiedRequest) -> None:
        """Have a prefill pod compute the prompt. If that fails, a decode pod does it all."""
        decision, routing = request.decision, request.routing
        if not (body := await prefill_body(request)):
            return
        routing.stage = "prefill"
        try:
            await self._attempt(request, self._prefill_call(body))
            routing.guessed_tokens = decision.prompt_tokens
        except ApiError as error:
            if error.status != 503:  # which says that the last prefill pod has just gone
                raise
        except (_NoResponse, OutOfResources) as error:
            cause = error.failure.cause if isinstance(error, _NoResponse) else error
            decision.error = "prefill_failed"
            _warn(
                request,
                f"pod {decision.prefill_pod}: no prefill, so a decode pod does it: {cause}",
            )
        finally:
            decision.status, routing.stage = None, "decode" if request.decode_body else "whole"

    async def _serve(self, request: ProxiedRequest, transport: Transport) -> None:
        """Make attempts until the client has a response."""
        try:
            while (pause_s := await self._attempt(request, transport)) is not None:
                if pause_s:
                    await asyncio.sleep(pause_s)
        except OutOfResources as error:
            _warn(request, str(error))
            raise ApiError(503, str(error), "overloaded") from None
        except _NoResponse as error:
            kind, said = error.failure.kind, f"pod {error.pod}: {error.failure.cause}"
            if kind == "unreachable":
                raise no_healthy_pod() from None
            if kind not in ("timeout", "broke_off"):  # which have been logged
                _warn(request, said)
            said = "no pod answered" if request.is_preflight else said
            raise ApiError(504 if kind == "timeout" else 502, said) from None

    async def _attempt(self, request: ProxiedRequest, transport: Transport) -> float | None:
        """Try one pod. Return the pause before the next attempt, or None if this was the last."""
        if request.trace:
            request.trace.enter("queue")
        asked_at = time.monotonic()
        try:
            route = await self._router.acquire(request.routing)
        except BaseException as error:
            if not (isinstance(error, ApiError) and error.code == "queue_full"):
                request.decision.hold_s += time.monotonic() - asked_at
            raise
        request.decision.hold_s += route.queued_s
        reader, was_abandoned = ResponseReader(request.routing, route, self._router), False
        try:
            self._transports[route.number] = transport
            self._note_route(request, route)
            _set_headers_for_pod(request, route)
            head = await transport.send(request, route)
            if request.trace:
                request.trace.note_head(head.status, head.failure and head.failure.kind)
            if head.failure and head.is_final:
                self._fail(request, reader, head.failure)
            elif head.failure:
                pause_s = await self._retry(request, route, head.failure)
                if pause_s is not None:
                    return pause_s
            if head.failure and not head.status:
                raise _NoResponse(route.pod, head.failure)
            self._begin(request, reader, head)
            try:
                await transport.deliver(reader, _headers_for_client(request, reader))
            except HttpError as error:  # the client's connection now ends without a clean finish
                request.decision.error = "broke_off"
                self._fail(request, reader, Failure("broke_off", f"a reply broke off ({error})"))
            return None
        except (asyncio.CancelledError, ClientLeft):
            was_abandoned = True
            raise
        finally:
            del self._transports[route.number]
            transport.end_attempt()
            self._release(request, reader, was_abandoned)

    async def _retry(self, request: ProxiedRequest, route: Route, failure: Failure) -> float | None:
        """Count a failure that the client has not seen. Return the pause before any retry."""
        routing = request.routing
        if failure.kind in ("error", "aborted") and routing.stage == "decode":
            failure = Failure("handover", f"after a prefill elsewhere, {failure.cause}")
        can_resend = not request.is_body_dropped and routing.stage != "prefill"
        pause_s = await self._router.retry(route, failure, can_resend=can_resend)
        if pause_s is None or request.is_body_dropped:  # as it may be while a worker waits here
            return None
        if failure.kind == "key":
            request.key_refused_by.append(route.pod)
        if failure.kind in ("no_reply", "stalled"):  # these leave no line in the pod's own log
            _warn(request, f"pod {route.pod}: {failure.cause}; trying again")
        if failure.kind not in ("unreachable", "busy"):  # that pod may have taken the blocks
            request.decode_body, routing.stage = None, "whole"
        return pause_s

    def _fail(self, request: ProxiedRequest, reader: ResponseReader, failure: Failure) -> None:
        """Count a failure after which no other pod can be tried, once for each attempt."""
        if not reader.has_failed:
            reader.has_failed = True
            _warn(request, f"pod {reader.route.pod}: {failure.cause}")
            self._router.fail(reader.route, failure)
            if failure.kind == "key" and request.refusing_pods is not None:
                request.refusing_pods.add(reader.route.pod)

    def _begin(self, request: ProxiedRequest, reader: ResponseReader, head: Head) -> None:
        """This response is the one that the client gets."""
        route, reader.status, reader.has_failed = reader.route, head.status, bool(head.failure)
        if head.failure and head.status < 300 and not head.is_final:
            request.decision.error = _error_in_stream(head.failure)
        if reader.is_sound and request.refusing_pods is not None:  # so the key is not wrong
            request.refusing_pods.update(request.key_refused_by)
        if request.routing.api == "responses" and reader.stage != "prefill":
            owner = Owner(
                route.pod, route.dp_rank, request.routing.tenant, request.routing.model or ""
            )
            reader.find_id = id_watcher(self._owners, owner, request.response_id)
        if route.settles_failures or head.status == 404:
            self._router.begin(route, head.status, is_success=reader.is_sound)

    def _release(
        self, request: ProxiedRequest, reader: ResponseReader, was_abandoned: bool
    ) -> None:
        """Tell the router how the attempt ended, and note what the response has shown."""
        decision, route = request.decision, reader.route
        if failure := reader.failure_at_end():
            decision.error = _error_in_stream(failure)
            reader.has_failed = failure.kind in MAYBE_THE_CLIENTS
            self._fail(request, reader, failure)
        if reader.first_token_at is not None:
            decision.ttft_s = reader.first_token_at - request.received_at
        usage = None if reader.has_failed else reader.usage.usage()
        outcome = Outcome(reader.is_sound, reader.has_token, was_abandoned, usage, decision.ttft_s)
        self._router.release(route, outcome)
        decision.status = reader.status or None
        if reader.stage != "decode":  # whose `cached_tokens` counts what was transferred
            decision.delivered_tokens = None
            if usage and request.routing.reports_hit:
                is_zero = (
                    usage.cached_tokens is None and usage.prompt_tokens and route.omits_zero_hit
                )
                if len(request.routing.prompts) < 2:  # else it is the hit of only one
                    decision.delivered_tokens = 0 if is_zero else usage.cached_tokens
                if usage.prompt_tokens:
                    decision.prompt_tokens = usage.prompt_tokens
                    self._renderer.confirm(request.rendering, usage.prompt_tokens)
        if request.counts_usage:
            note_usage(request, reader, was_abandoned=was_abandoned)
        if request.trace:
            request.trace.end_attempt(reader.first_token_at)

    def _abort(self, abort: Abort) -> None:
        if transport := self._transports.get(abort.number):
            transport.abort(abort.failure, is_optional=abort.is_optional)

    def _note_route(self, request: ProxiedRequest, route: Route) -> None:
        decision, stage = request.decision, request.routing.stage
        decision.model, decision.pod, decision.dp_rank = route.model, route.pod, route.dp_rank
        if stage == "decode":  # the prefill pod's hit is the one that counts
            return
        if stage == "prefill":
            decision.prefill_pod = route.pod
        if decision.routing_s is None:
            decision.routing_s = time.monotonic() - request.received_at - route.queued_s
            decision.seen_tokens = route.seen_tokens
        decision.reason, decision.cost = route.reason, route.cost
        decision.prompt_tokens, decision.predicted_tokens = route.prompt_tokens, route.hit_tokens
        decision.available_tokens, decision.available_on = (
            route.available_tokens,
            route.available_on,
        )
        decision.fallback = request.rendering.error.reason if request.rendering.error else None


def _set_headers_for_pod(request: ProxiedRequest, route: Route) -> None:
    if request.tenant and route.authorization:
        request.changed_headers[b"authorization"] = route.authorization.encode()
    elif request.tenant:  # an earlier attempt's pod may have had a key
        request.changed_headers[b"authorization"] = None
    if request.trace:
        request.changed_headers.update(
            request.trace.begin_attempt(route.pod, request.routing.stage)
        )


def _headers_for_client(request: ProxiedRequest, reader: ResponseReader) -> Headers:
    """The headers that kvfold adds. A refusal says nothing of what others have asked."""
    decision = request.decision
    headers = [(b"x-kvfold-request-id", decision.id.encode())]
    if reader.status in (401, 403) or request.is_preflight:
        return headers
    if request.reservation:
        limits = request.reservation.headers(request.routing.path)
        headers += [(name.encode(), value.encode()) for name, value in limits.items()]
    headers.append((b"x-kvfold-pod", quoted(reader.route.pod, ":/[]@")))
    if reader.is_sound:
        headers.append((b"x-kvfold-hit-tokens", b"%d" % decision.predicted_tokens))
    if reader.stage == "decode":
        headers.append((b"x-kvfold-prefill-pod", quoted(decision.prefill_pod, ":/[]@")))
    return headers


def _error_in_stream(failure: Failure) -> str:
    return "refused_in_stream" if failure.kind in MAYBE_THE_CLIENTS else "failed_in_stream"


def _warn(request: ProxiedRequest, message: str) -> None:
    warn(request.decision.id, request.decision.trace_id, message)
