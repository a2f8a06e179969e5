"""Runs the application on uvicorn. No other module uses uvicorn's internals.

They provide limits on slow clients, and three fast paths: one write for a whole reply, direct
writes of chunks, and noticing without a task that a client has left. Each fast path falls back to
plain ASGI behind middleware, under another server, and on a uvicorn that lacks one of `_INTERNALS`.
"""

import asyncio
import contextlib
import logging
import pkgutil
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from ...config import Settings
from . import tls
from .errors import ApiError
from .upstream import Headers

try:
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
except ImportError:  # `_MISSING` then says so, and they are not used
    HttpToolsProtocol = RequestResponseCycle = object  # type: ignore[assignment, misc]

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 256 << 10  # uvicorn would gather a header of any length
MIN_UPLOAD_RATE = 1000  # bytes a second, over each `client_timeout_s`
AFTER_DRAIN_S = 5  # after the drain, for requests whose connections were cut to end
TLS_LINGER_S = 2.0  # an idle client never answers the end of TLS, for which uvloop waits 30 s
KEEPALIVE_S = 75  # longer than clients and load balancers keep an idle connection
_CONNECTION = "kvfold_connection"  # in a scope's `state`
_INTERNALS = {
    "uvicorn.config:Config": "load ssl",
    "uvicorn.server:Server": "on_tick server_state shutdown",
    "uvicorn.server:ServerState": "connections",
    "uvicorn.protocols.http.flow_control:FlowControl": "read_paused resume_reading write_paused",
    "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol": (
        "_unset_keepalive_if_required app_state cycle flow headers on_body on_headers_complete "
        "on_message_complete parser send_400_response timeout_keep_alive_task transport url"
    ),
    "uvicorn.protocols.http.httptools_impl:RequestResponseCycle": (
        "access_log chunked_encoding default_headers disconnected flow keep_alive message_event "
        "more_body on_response response_complete response_started scope transport"
    ),
}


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


_MISSING = list(_missing_internals())
_DIRECT_CYCLE = None if _MISSING else RequestResponseCycle  # the type that may be written to


def create_server(app: ASGIApp, settings: Settings) -> "PlainServer":
    """Return a server for the application. Its caller handles signals, and runs the lifespan."""
    context = tls.for_clients(settings)
    options: dict[str, Any] = {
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
            "that offers an upgrade may lose its body, and a stop may outlast `drain_s`; "
            "install an earlier uvicorn or a later kvfold",
            uvicorn.__version__,
            ", ".join(_MISSING),
        )
        options |= {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}
        return PlainServer(uvicorn.Config(app, **options))
    config = uvicorn.Config(app, http=ClientConnection, **options)
    config.load()
    config.ssl = context
    return _Server(config, settings)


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

    def __init__(self, config: uvicorn.Config, settings: Settings) -> None:
        super().__init__(config)
        self._drain_s, self._client_timeout_s = settings.drain_s, settings.client_timeout_s

    def configure(self, settings: Settings, context: ssl.SSLContext | None) -> None:
        super().configure(settings, context)
        self._drain_s, self._client_timeout_s = settings.drain_s, settings.client_timeout_s

    async def on_tick(self, counter: int) -> bool:
        """Check the clients' deadlines each second. uvicorn calls this ten times a second."""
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
        await super().shutdown(sockets)
        timer.cancel()
        reaping.cancel()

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


class ClientConnection(HttpToolsProtocol):
    """uvicorn's connection, with limits. Its requests can find it, and may offer an upgrade."""

    on_leave: Callable[[], None] | None = None

    _framing = 0  # bytes in a row that are not of a body

    _uploaded = 0  # bytes of bodies
    _plain_head = b""  # of a request that offers an upgrade, without the offer
    _awaited: object = None  # what the client has yet to send, as of the last check
    _awaited_since = 0.0

    def check_deadline(self, now: float, limit_s: float) -> None:
        """Close the connection if the client has stalled that long in its headers or body."""
        cycle = self.cycle
        awaited: object = None
        is_between = cycle is None or cycle.response_complete
        if is_between and self.timeout_keep_alive_task is None:
            awaited = "a head", cycle  # however it trickles
        elif not is_between and cycle.more_body and not self.flow.read_paused:
            awaited = self._uploaded // (MIN_UPLOAD_RATE * limit_s), cycle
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

    def data_received(self, data: bytes) -> None:
        self._framing += len(data)
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                # The parser has passed over the body, so it gets the request again with no offer.
                if not self._plain_head:
                    return self.send_400_response("CONNECT is not supported.")
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
        if self._framing > MAX_HEAD_BYTES and not self.transport.is_closing():
            if self.cycle is None or self.cycle.response_complete:
                self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES} bytes.")
            self.transport.close()
        return None

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
        elif (method := self.parser.get_method()) != b"CONNECT":
            first = b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())
            lines = (b": ".join(header) for header in self.headers if header[0] != b"upgrade")
            self._plain_head = b"\r\n".join([first, *lines, b"", b""])

    def on_body(self, body: bytes) -> None:
        self._framing, self._uploaded = 0, self._uploaded + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state = {**self.app_state, _CONNECTION: self}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        del self.app_state[_CONNECTION]
        if self.on_leave:
            self.on_leave()


class UnlessClientLeaves:
    """A `with` block that ends quietly when the client leaves. Read the body before entering it."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._connection: ClientConnection | None = scope.get("state", {}).get(_CONNECTION)
        self._receive = receive
        self._task: Any = asyncio.current_task()
        self._watching: asyncio.Task[None] | None = None
        self._has_left = False

    def __enter__(self) -> None:
        if self._connection and not self._connection.transport.is_closing():
            self._connection.on_leave = self._leave
            self._connection.flow.resume_reading()  # a large body has paused it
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


def send_in_one_write(send: Send, headers: Headers, body: bytes) -> bool:
    """Send a whole 200 reply in one write, where `send` takes two. Return whether it did."""
    cycle = _writable_cycle(send)
    if not (cycle and cycle.keep_alive and (b"content-length", b"%d" % len(body)) in headers):
        return False
    lines = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
    cycle.transport.write(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%b" % (lines, body))
    cycle.response_started = cycle.response_complete = True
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
) -> Callable[[bytes], bool] | None:
    """Return a function that writes a chunk without a task, or is False if it would block."""
    cycle = _writable_cycle(send)
    if not (cycle and cycle.chunked_encoding):
        return None
    flow, write = cycle.flow, cycle.transport.write

    def write_chunk(chunk: bytes) -> bool:
        if flow.write_paused or cycle.disconnected:
            return False
        on_chunk(chunk)
        if edit is None or (chunk := edit(chunk, False)):
            write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        return True

    return write_chunk
