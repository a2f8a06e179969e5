"""Runs the application on uvicorn. No other module uses uvicorn's internals.

They provide limits on slow clients, and the fast paths: no task or timer for each request, a small
body handed over whole, one write for a reply's head and body, direct writes of chunks, and noticing
without a task that a client has left. Each fast path falls back to plain ASGI behind middleware,
under another server, and on a uvicorn that lacks one of `_INTERNALS`.
"""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import pkgutil
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from ...cext.net.headers import message
from ...cext.net.replies import ChunkWriter, framed
from ...cext.net.requests import BadRequest, RequestReader
from ...config import Settings
from . import tls
from .acceptor import Acceptor, ConnectionCounts
from .buffers import UNCOUNTED_BYTES, WHOLE_BODY
from .errors import ApiError
from .listener import BACKLOG
from .upstream import Headers

try:
    from uvicorn.protocols.http.flow_control import FlowControl
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
except ImportError:  # `_MISSING` then says so, and they are not used
    FlowControl = HttpToolsProtocol = RequestResponseCycle = object  # type: ignore[assignment, misc]

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 256 << 10  # uvicorn would gather a header of any length
MIN_UPLOAD_RATE = 1000  # bytes a second, over each `client_timeout_s`
AFTER_DRAIN_S = 5  # after the drain, for requests whose connections were cut to end
TLS_LINGER_S = 2.0  # an idle client never answers the end of TLS, for which uvloop waits 30 s
LAST_REQUEST_S = 1.0  # for which a stop waits on a connection that is between requests
KEEPALIVE_S = 75  # longer than clients and load balancers keep an idle connection
_CONNECTION = "kvfold_connection"  # the key in a request's scope
_INTERNALS = {
    "uvicorn.config:Config": "load ssl",
    "uvicorn.server:Server": "on_tick server_state servers shutdown startup",
    "uvicorn.server:ServerState": "connections default_headers tasks",
    "uvicorn.protocols.http.flow_control:FlowControl": (
        "pause_reading read_paused resume_reading write_paused"
    ),
    "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol": (
        "access_log access_logger app client cycle flow logger loop pause_writing scheme "
        "send_400_response server server_state shutdown transport"
    ),
    "uvicorn.protocols.http.httptools_impl:RequestResponseCycle": (
        "access_log body chunked_encoding default_headers disconnected flow keep_alive "
        "message_event more_body on_response response_complete response_started run_asgi scope "
        "transport waiting_for_100_continue"
    ),
}
_CYCLE_PARAMETERS = (  # which are passed by position
    "scope transport flow logger access_logger access_log default_headers message_event "
    "expect_100_continue keep_alive on_response"
)


def _missing_internals() -> Iterator[str]:
    """Yield each of `_INTERNALS` that its class neither defines nor uses in a method."""
    for path, names in _INTERNALS.items():
        try:
            members = vars(pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            yield path
            continue
        methods = [each.__code__ for each in members.values() if hasattr(each, "__code__")]
        known = set(members).union(*(code.co_names for code in methods))
        yield from (f"{path}.{name}" for name in names.split() if name not in known)
        if path.endswith(":RequestResponseCycle"):
            _, *parameters = inspect.signature(members["__init__"]).parameters
            if parameters != _CYCLE_PARAMETERS.split():
                yield f"{path}({_CYCLE_PARAMETERS})"


_MISSING = list(_missing_internals())
_DIRECT_CYCLE = None if _MISSING else RequestResponseCycle  # the type that may be written to


def create_server(
    app: ASGIApp, settings: Settings, counts: ConnectionCounts | None = None
) -> "PlainServer":
    """Return a server for the application. Its caller handles signals, and runs the lifespan.

    With `counts`, it shares its listener with other workers.
    """
    context = tls.for_clients(settings)
    options: dict[str, Any] = {
        "backlog": BACKLOG,
        "lifespan": "off",
        "ws": "none",
        "log_config": None,
        "log_level": "warning",
        "access_log": False,
        "proxy_headers": False,
        "timeout_keep_alive": KEEPALIVE_S,
        "timeout_graceful_shutdown": int(settings.drain_s) + AFTER_DRAIN_S,
    }
    if _MISSING:
        log.warning(
            "uvicorn %s lacks %s, so kvfold serves plain ASGI: requests cost more CPU, slow "
            "uploads are not cut after `client_timeout_s`, headers have no size limit, a request "
            "that offers an upgrade may lose its body, workers share connections unevenly, "
            "and a stop may outlast `drain_s`; "
            "install an earlier uvicorn or a later kvfold",
            uvicorn.__version__,
            ", ".join(_MISSING),
        )
        options |= {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}
        return PlainServer(uvicorn.Config(app, **options))
    config = uvicorn.Config(app, http=ClientConnection, **options)
    config.load()
    config.ssl = context
    return _Server(config, settings, counts)


class PlainServer(uvicorn.Server):
    def configure(self, settings: Settings, context: ssl.SSLContext | None) -> None:
        """Take over reloaded settings. New connections get the certificate in `context`."""
        self.config.timeout_graceful_shutdown = int(settings.drain_s) + AFTER_DRAIN_S
        if context and self.config.ssl:
            tls.hand_over(self.config.ssl, context)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _Server(PlainServer):
    """Also drops stalled clients, and cuts the connections that outlast `drain_s`."""

    def __init__(
        self, config: uvicorn.Config, settings: Settings, counts: ConnectionCounts | None
    ) -> None:
        super().__init__(config)
        self._drain_s, self._client_timeout_s = settings.drain_s, settings.client_timeout_s
        self._counts = counts
        self._acceptor: Acceptor | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if not (self._counts and sockets):
            return await super().startup(sockets)
        await super().startup([])
        config, state = self.config, self.server_state
        connection: Callable[..., asyncio.Protocol] = config.http_protocol_class
        protocol = partial(connection, config=config, server_state=state, app_state={})
        self._acceptor = Acceptor(sockets[0], self._counts, state.connections, protocol, config.ssl)
        return self.servers.append(self._acceptor)  # type: ignore[arg-type]

    def configure(self, settings: Settings, context: ssl.SSLContext | None) -> None:
        super().configure(settings, context)
        self._drain_s, self._client_timeout_s = settings.drain_s, settings.client_timeout_s

    async def on_tick(self, counter: int) -> bool:
        """Check the clients' deadlines each second. uvicorn calls this ten times a second."""
        if self._acceptor:
            self._acceptor.show_count()
        if counter % 10 == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, ClientConnection):
                    connection.check_deadline(now, self._client_timeout_s)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._drain_s, self._cut_connections)
        reaping = asyncio.create_task(self._reap_closed_tls())
        await self._hear_last_requests()
        await super().shutdown(sockets)
        timer.cancel()
        reaping.cancel()

    async def _hear_last_requests(self) -> None:
        """Stop accepting, and let requests arrive that are on their way. uvicorn would cut them."""
        for server in self.servers:
            server.close()
        state, give_up_at = self.server_state, time.monotonic() + LAST_REQUEST_S
        state.default_headers = [*state.default_headers, (b"connection", b"close")]
        await asyncio.sleep(0)  # for those that have just been accepted
        while time.monotonic() < give_up_at:
            cycles = [
                each.cycle for each in state.connections if isinstance(each, ClientConnection)
            ]
            for cycle in filter(None, cycles):
                cycle.default_headers = state.default_headers
            # A connection is not known until its handshake ends.
            is_all_known = not (self._acceptor.opening if self._acceptor else self.config.ssl)
            if is_all_known and all(cycle and not cycle.response_complete for cycle in cycles):
                return
            await asyncio.sleep(LAST_REQUEST_S / 50)

    async def _reap_closed_tls(self) -> None:
        while self.config.ssl:
            closed = [
                c.transport for c in self.server_state.connections if c.transport.is_closing()
            ]
            await asyncio.sleep(TLS_LINGER_S if closed else TLS_LINGER_S / 10)
            for transport in closed:
                transport.abort()

    def _cut_connections(self) -> None:
        """Abort all connections, so that their requests end as if the clients had left."""
        if connections := list(self.server_state.connections):
            log.warning("cutting %d connections; see the setting `drain_s`", len(connections))
        for connection in connections:
            connection.transport.abort()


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
            _CONNECTION: self,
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


class UnlessClientLeaves:
    """A `with` block that ends quietly when the client leaves. Read the body before entering it."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._connection: ClientConnection | None = scope.get(_CONNECTION)
        self._receive = receive
        self._task: Any = asyncio.current_task(self._connection and self._connection.loop)
        self._watching: asyncio.Task[None] | None = None
        self._has_left = False

    def __enter__(self) -> None:
        if self._connection and not self._connection.transport.is_closing():
            self._connection.on_leave = self._leave
            if self._connection.flow.read_paused:  # by a large body
                self._connection.flow.resume_reading()
        else:
            self._watching = asyncio.create_task(self._watch())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        if self._watching:
            self._watching.cancel()
        elif self._connection and self._connection.on_leave == self._leave:
            self._connection.on_leave = None
        return self._has_left and not self._task.uncancel() and kind is asyncio.CancelledError

    async def _watch(self) -> None:
        await self._receive()
        self._leave()

    def _leave(self) -> None:
        self._has_left = True
        self._task.cancel()


def send_in_one_write(
    send: Send, headers: Headers, body: bytes, is_chunked: bool = False, is_whole: bool = True
) -> bool:
    """Send a 200 reply's head and body so far, where `send` takes two writes. Return if it did.

    Unless it `is_chunked`, the headers have the length of the whole body.
    """
    cycle: Any = _writable_cycle(send)
    if not (cycle and cycle.keep_alive and (is_whole or is_chunked)):
        return False
    if cycle.response_started or cycle.scope["method"] == "HEAD":
        return False
    headers = cycle.default_headers + headers
    if is_chunked:
        headers.append((b"transfer-encoding", b"chunked"))
        body = (body and framed(body)) + (framed(b"") if is_whole else b"")
    connection = cycle.scope.get(_CONNECTION)
    write = connection.write_soon if connection and is_whole else cycle.transport.write
    write(message(b"HTTP/1.1 200 OK", headers, body))
    cycle.response_started, cycle.chunked_encoding = True, is_chunked
    cycle.waiting_for_100_continue = False
    if is_whole:
        cycle.response_complete = True
        cycle.message_event.set()
        cycle.on_response()
    return True


def _writable_cycle(send: Send) -> RequestResponseCycle | None:
    """Return uvicorn's state of the request, if `send` is its own and won't wait or log."""
    cycle: Any = getattr(send, "__self__", None)
    if type(cycle) is not _DIRECT_CYCLE or cycle.access_log:
        return None
    return None if cycle.flow.write_paused or cycle.disconnected else cycle


def chunk_writer(
    send: Send,
    on_chunk: Callable[[bytes], None],
    edit: Callable[[bytes, bool], bytes] | None = None,
) -> ChunkWriter | None:
    """Return what writes a reply's next chunks without a task, until a write would block."""
    cycle: Any = _writable_cycle(send)
    if not (cycle and cycle.chunked_encoding and (connection := cycle.scope.get(_CONNECTION))):
        return None
    connection.writer = writer = ChunkWriter(cycle.transport.write, on_chunk, edit)
    return None if cycle.transport.is_closing() else writer
