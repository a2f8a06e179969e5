"""kvfold's own HTTP relay. A response is kept from the client until it shows that it is sound."""

import asyncio

from starlette.types import Receive, Scope, Send

from ..engines.failures import Failure, failure_in, failure_of, is_preamble
from ..net import relay
from ..net.buffers import ALLOCATION, Allocation
from ..net.upstream import (
    Connection,
    ConnectionPool,
    Headers,
    HttpError,
    LateReply,
    NoReply,
    Unreachable,
)
from ..net.uvicorn_adapter.replies import UnlessClientLeaves, relay_rest, send_in_one_write
from ..routing.messages import Route
from .response_reader import ResponseReader
from .transport import Head, ProxiedRequest, Transport

PREAMBLE_S = 0.25  # for which a stream's opening events wait to see if an error follows them
MAX_PREAMBLE_BYTES = 256 << 10
_SOUND = Head(200)


class HttpRelay(Transport):
    """The transport for one request that came to the gateway's own port."""

    _request: ProxiedRequest

    def __init__(
        self, pool: ConnectionPool, timeout_s: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._pool, self._timeout_s, self._receive, self._send = pool, timeout_s, receive, send
        self._allocation: Allocation | None = scope.get(ALLOCATION)
        self._pod: Connection | None = None  # of the open attempt
        self._reader: ResponseReader | None = None
        self._aborted_for: Failure | None = None
        self._is_retry = False
        self._start = b""  # of the response's body

    async def open(self, request: ProxiedRequest) -> UnlessClientLeaves:
        self._request = request
        return UnlessClientLeaves(request.scope, self._receive)

    async def send(self, request: ProxiedRequest, route: Route) -> Head:
        try:
            kept = None if self._is_retry else self._pool.take_idle(route.url)
            pod = self._pod = kept or await self._pool.connect(route.url)
        except Unreachable as error:
            return Head(0, Failure("unreachable", str(error)))
        pod.set_deadline(self._timeout_s, self._time_out)
        if self._allocation and self._allocation.size:
            self._allocation.drop_body = self._drop_body
        try:
            headers = relay.headers_for_pod(
                request.scope, route.rank_header, request.changed_headers
            )
            # No variable may keep the body alive while the pod works.
            relay.send_request(pod, request.scope, headers, request.body_for(route))
            while not pod.has_begun():  # an engine sends a stream's head before it does any work
                await pod.wait_for_data()
            start = pod.take()
            if pod.is_stream and not pod.is_whole and pod.status == 200 and is_preamble(start):
                start = await self._past_preamble(pod, start)
        except HttpError as error:
            return self._head_after(pod, error)
        self._start = start
        if pod.status != 200 or not request.routing.uses_engine:
            return Head(pod.status, failure_of(pod.status))
        failure = failure_in(start, is_stream=request.routing.streams)
        return Head(200, failure) if failure else _SOUND

    async def deliver(self, reader: ResponseReader, headers: Headers) -> None:
        pod, send, self._reader = self._pod, self._send, reader
        assert pod
        start = self._start + pod.take()  # more may have come while a worker asked about a retry
        if self._allocation and self._allocation.size and self._drop_body():
            self._allocation.complete(0)
        edit, is_whole = self._request.reply_edit(reader.status), pod.is_whole
        headers = relay.headers_for_client(pod, is_edited=edit is not None) + headers
        if start:
            reader.on_chunk(start)
        if edit:
            start = edit(start, is_whole)
        is_chunked = edit is not None or not pod.is_sized
        if pod.status != 200 or not send_in_one_write(send, headers, start, is_chunked, is_whole):
            await send({"type": "http.response.start", "status": pod.status, "headers": headers})
            await send({"type": "http.response.body", "body": start, "more_body": not is_whole})
        if not is_whole:
            await relay_rest(pod, send, reader.on_chunk, edit)
        reader.usage.end()

    def abort(self, failure: Failure, *, is_optional: bool) -> None:
        can_resend = not (self._reader or self._request.is_body_dropped)
        if self._pod and not self._aborted_for and (can_resend or not is_optional):
            self._aborted_for = failure
            self._pod.fail(failure.cause)

    def end_attempt(self) -> None:
        if self._pod:
            self._pool.release(self._pod)
        if self._allocation:
            self._allocation.drop_body = None
        self._pod, self._aborted_for, self._is_retry = None, None, True

    async def _past_preamble(self, pod: Connection, start: bytes) -> bytes:
        try:
            async with asyncio.timeout(None if self._request.waits_for_token else PREAMBLE_S):
                while not pod.is_whole and len(start) < MAX_PREAMBLE_BYTES:
                    await pod.wait_for_data()
                    if not is_preamble(start := start + pod.take()):
                        break
        except TimeoutError:
            pass
        return start + pod.take()

    def _head_after(self, pod: Connection, error: HttpError) -> Head:
        if isinstance(error, LateReply):
            return Head(0, Failure("timeout", str(error)), is_final=True)
        if pod.status or isinstance(error, NoReply) or self._aborted_for:
            no_reply = Failure("no_reply", f"a request got no reply ({error})")
            return Head(0, self._aborted_for or no_reply)
        return Head(0, Failure("broke_off", f"a reply cannot be passed on ({error})"), True)

    def _time_out(self) -> None:
        if self._pod and not (self._reader and self._reader.has_body):
            cause = f"nothing came in {self._timeout_s:g} s; see the setting `reply_timeout_s`"
            self._pod.fail(cause, LateReply)

    def _drop_body(self) -> bool:
        assert self._pod
        if self._pod.transport.get_write_buffer_size():
            return False
        self._request.drop_body()
        return True
