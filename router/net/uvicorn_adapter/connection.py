"""One client's connection: from its bytes to the application, within limits."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Sized
from typing import Any

from ....cext.net.replies import ChunkWriter
from ....cext.net.requests import BadRequest, RequestReader
from ..buffers import UNCOUNTED_BYTES, WHOLE_BODY
from ..errors import ApiError
from ..upstream import Headers
from .internals import FlowControl, HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 256 << 10  # uvicorn would gather a header of any length
MIN_UPLOAD_RATE = 1000  # bytes a second, over each `client_timeout_s`
KEEPALIVE_S = 75  # longer than clients and load balancers keep an idle connection
CONNECTION = "kvfold_connection"  # the key in a request's scope


class _Event:
    """What uvicorn needs of an `asyncio.Event`, at a fraction of the cost. It starts out set."""

    _is_set = True
    _waiters: tuple[asyncio.Future[None], ...] = ()

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def clear(self) -> None:
        self._is_set = False

    async def wait(self) -> None:
        if not self._is_set:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters = (*(each for each in self._waiters if not each.done()), waiter)
            await waiter


class _Flow(FlowControl):
    """Reads no more while several requests wait their turn, or a client could queue any number."""

    def __init__(self, transport: asyncio.Transport, pipelined: Sized) -> None:
        super().__init__(transport)
        self._pipelined = pipelined

    def resume_reading(self) -> None:
        if len(self._pipelined) <= 1:
            super().resume_reading()


class ClientConnection(HttpToolsProtocol):
    """uvicorn's connection, with limits, and with a cheaper way from bytes to the application."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.on_leave: Callable[[], None] | None = None
        self.writer: ChunkWriter | None = None  # of the stream that is being sent
        common = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "server": self.server,
            "client": self.client,
            "scheme": self.scheme,
            "root_path": "",
            CONNECTION: self,
        }
        self._reader = RequestReader(common, self._on_request, self._on_more)
        self._pipelined: deque[RequestResponseCycle] = deque()
        self.flow = _Flow(transport, self._pipelined)
        self._served: RequestResponseCycle | None = None  # `cycle`, unless that is pipelined
        self._is_held = False  # `cycle` has not been started, since its small body is on its way
        self._unsent = b""  # a whole reply
        self._is_idle = False  # nothing has come since the last reply
        self._next: asyncio.Future[RequestResponseCycle | None] | None = None  # a task awaits it
        self._awaited: object = None  # what the client has yet to send, as of the last check
        self._awaited_since = 0.0

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._reader.close()
        self._block_writer()
        if self._pipelined and self._served:  # uvicorn tells only the last request
            self._served.disconnected = True
            self._served.message_event.set()
        if self._is_held:
            self._start(self.cycle)
        elif self._next and not self._next.done():
            self._next.set_result(None)
        if self.on_leave:
            self.on_leave()

    def eof_received(self) -> None:
        self._flush()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._block_writer()

    def shutdown(self) -> None:
        self._flush()
        super().shutdown()

    def write_soon(self, reply: bytes) -> None:
        """Write it after the other requests that are ready, which then find the caches warm."""
        if len(self.server_state.connections) > 1:
            self._unsent += reply
            self.loop.call_soon(self._flush)
        else:
            self.transport.write(reply)

    def data_received(self, data: bytes) -> None:
        self._is_idle = False
        if self._unsent:  # or a refusal of this data could overtake it
            self._flush()
        try:
            self._reader.feed(data)
        except BadRequest as error:
            served = self._served
            if served and served.response_started and not served.response_complete:
                return self.transport.close()
            return self.send_400_response(str(error))
        if self._reader.framing > MAX_HEAD_BYTES and not self.transport.is_closing():
            if self.cycle is None or self.cycle.response_complete:
                self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES} bytes.")
            self.transport.close()
        return None

    def check_deadline(self, now: float, limit_s: float) -> None:
        """Close the connection if it has long been idle, or stalled in its headers or body."""
        cycle = self.cycle
        if self._is_held:  # it may be refused for its head alone
            self._start(cycle)
        awaited: object = None
        is_between = cycle is None or cycle.response_complete
        if is_between:
            awaited = "a head", self._is_idle, cycle  # however it trickles
            limit_s = KEEPALIVE_S if self._is_idle else limit_s
        elif cycle.more_body and not (self.flow.read_paused or self._pipelined):
            awaited = self._reader.uploaded // (MIN_UPLOAD_RATE * limit_s), cycle
        if awaited is None or awaited != self._awaited:
            self._awaited, self._awaited_since = awaited, now
        elif now >= self._awaited_since + limit_s and not self.transport.is_closing():
            if not (is_between or cycle.response_started):
                self._write_timeout(limit_s)
            self.transport.close()

    def _write_timeout(self, limit_s: float) -> None:
        cause = f"the body stalled for {limit_s:g} s; see the setting `client_timeout_s`"
        refusal = ApiError(408, cause).response(self.cycle.scope["path"])
        headers = b"\r\n".join(map(b": ".join, [*refusal.raw_headers, (b"connection", b"close")]))
        self.transport.write(b"HTTP/1.1 408 Request Timeout\r\n%b\r\n\r\n" % headers + refusal.body)

    def _on_request(
        self, scope: Any, keeps_alive: bool, expects_continue: bool, body: bytes, has_more: bool
    ) -> None:
        earlier, event = self.cycle, _Event()
        self.cycle = cycle = RequestResponseCycle(
            scope,
            self.transport,
            self.flow,
            self.logger,
            self.access_logger,
            self.access_log,
            self.server_state.default_headers,
            event,  # type: ignore[arg-type]
            expects_continue,
            keeps_alive,
            self._on_response,
        )
        if not has_more and len(body) <= UNCOUNTED_BYTES:
            cycle.body = scope[WHOLE_BODY] = body  # type: ignore[assignment]
            cycle.more_body = False
        elif body:
            self._on_more(body, has_more)
        else:
            event.clear()
        if not (earlier is None or earlier.response_complete):
            self.flow.pause_reading()
            self._pipelined.append(cycle)
        elif has_more and not expects_continue and _is_small(scope["headers"]):
            self._is_held = True  # many clients write the head and the body separately
        else:
            self._start(cycle)

    def _on_more(self, body: bytes, has_more: bool) -> None:
        cycle: Any = self.cycle
        if cycle.response_complete:
            return
        if cycle.body:
            cycle.body += body
        else:
            cycle.body = bytearray(body) if has_more else body
        cycle.more_body = has_more
        if len(cycle.body) > UNCOUNTED_BYTES:
            self.flow.pause_reading()
        cycle.message_event.set()
        if self._is_held and not has_more:
            cycle.body = cycle.scope[WHOLE_BODY] = bytes(cycle.body)
            self._start(cycle)

    def _on_response(self) -> None:
        self.writer = None
        if self.transport.is_closing():
            return
        if self._pipelined:
            self._start(self._pipelined.popleft())
        else:
            self._is_idle = True
        if self.flow.read_paused:
            self.flow.resume_reading()

    def _start(self, cycle: RequestResponseCycle) -> None:
        waiting, self._next, self._is_held = self._next, None, False
        self._served = cycle
        if waiting and not waiting.done():
            waiting.set_result(cycle)
        else:
            task = self.loop.create_task(self._serve(cycle), context=contextvars.Context())
            task.add_done_callback(self.server_state.tasks.discard)
            self.server_state.tasks.add(task)

    async def _serve(self, cycle: Any) -> None:
        """Serve requests in turn, unless one leaves a context variable that the next would see."""
        while cycle:
            await cycle.run_asgi(self.app)
            cycle.body = b""
            cycle.scope.pop(WHOLE_BODY, None)
            if self._next or self.transport.is_closing() or contextvars.copy_context():
                return
            self._next = self.loop.create_future()
            cycle = await self._next

    def _flush(self) -> None:
        reply, self._unsent = self._unsent, b""
        if reply and not self.transport.is_closing():
            self.transport.write(reply)

    def _block_writer(self) -> None:
        if self.writer:
            self.writer.is_blocked, self.writer = True, None


def _is_small(headers: Headers) -> bool:
    for name, value in headers:
        if name == b"content-length":
            return len(value) < 20 and int(value) <= UNCOUNTED_BYTES
    return False
