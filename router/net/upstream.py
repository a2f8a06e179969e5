"""An HTTP/1.1 client for pods. It adds nothing, decodes nothing and follows nothing.

It is on every request's path, so it does far less than a general client. No error's message quotes
a request or a reply. What goes into a request must already be valid HTTP.
"""

import asyncio
import errno
import math
import socket
import ssl
from collections.abc import Callable
from typing import Any

from yarl import URL

from ...cext.net.headers import message
from ...cext.net.replies import ReplyReader

CONNECT_TIMEOUT_S = 6.0  # a health probe times out sooner, and counts that as no answer
KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5 s
# A host that has vanished sends no reset. These find that out in about a minute, where they exist.
TCP_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
MAX_COPIED = 64 << 10  # a body up to this size is joined to its head, which makes a cheaper write
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

Headers = list[tuple[bytes, bytes]]


class HttpError(Exception):
    pass


class NoReply(HttpError):
    """The pod sent not one byte, so another may be tried."""


class Unreachable(NoReply):
    """The request never reached the pod."""


class BadCertificate(Unreachable):
    """The pod's TLS certificate could not be verified."""


class OutOfResources(HttpError):
    """kvfold itself could make no connection, which says nothing of the pod."""


class BrokenReply(HttpError):
    """The pod failed part-way, or did not speak HTTP. The client must not see a clean finish."""


class LateReply(HttpError):
    """The reply did not come before the caller's deadline."""


class Connection(ReplyReader, asyncio.Protocol):
    """A connection to a pod, for one request at a time."""

    def __init__(self, base_url: str, url: URL) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(self._loop)
        self.base_url = base_url
        self.idle_until = 0.0
        self.on_deadline: Callable[[], None] | None = None
        self._deadline, self._timer_at = 0.0, math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._base_path = url.raw_path.rstrip("/").encode()
        self._host = b" HTTP/1.1\r\nhost: " + url.raw_authority.encode()

    def request(self, method: bytes, target: bytes, headers: Headers, body: bytes) -> None:
        start = b"".join((method, b" ", self._base_path, target, self._host))
        if body or method != b"GET":
            start += b"\r\ncontent-length: %d" % len(body)
        self.expect_reply()
        if self.transport.is_closing():
            self.fail("the connection was closed")
        elif len(body) <= MAX_COPIED:
            # After the other requests that are ready, which then find the CPU's caches warm.
            self._loop.call_soon(self._write, message(start, headers, body))
        else:
            self.transport.writelines((message(start, headers, b""), body))

    def set_deadline(self, after_s: float, on_deadline: Callable[[], None]) -> None:
        """Make that call in time, unless the connection is released. Requests share one timer."""
        self._deadline, self.on_deadline = self._loop.time() + after_s, on_deadline
        if self._deadline < self._timer_at:
            self._set_timer()

    def fail(self, cause: str, kind: type[HttpError] | None = None) -> None:
        """Close the connection. The reader of an unfinished reply gets an error after its data."""
        if not (self.is_whole or self.error):
            self.error = (kind or (BrokenReply if self.has_received else NoReply))(cause)
        self.transport.abort()
        self.wake()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        made = transport.get_extra_info("socket")
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in TCP_KEEPALIVE.items():
            if hasattr(socket, option):
                made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def connection_lost(self, error: Exception | None) -> None:
        self.stop_parsing()
        self._timer_at = 0.0  # so that no other is set
        if self._timer:
            self._timer.cancel()
        framing = {b"content-length", b"transfer-encoding"}
        if self.status and not (error or self.error) and framing.isdisjoint(dict(self.headers)):
            self.is_whole = True
        self.fail("the connection was " + ("reset" if error else "closed"))

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._on_timer)

    def _on_timer(self) -> None:
        was_put_off = self._deadline > self._timer_at
        self._timer, self._timer_at = None, math.inf
        if self.on_deadline and was_put_off:
            self._set_timer()
        elif self.on_deadline:
            self.on_deadline()


class ConnectionPool:
    """The connections to pods, kept alive between requests. It belongs to one event loop."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self.tls = tls  # for new connections
        self._loop = asyncio.get_running_loop()
        self._idle: dict[str, list[Connection]] = {}  # the longest idle first
        self._sweeping = self._loop.call_later(KEEPALIVE_S, self._sweep)

    def take_idle(self, base_url: str) -> Connection | None:
        """Return an idle connection, if any. Pass it to `release` afterwards, as with `connect`."""
        idle = self._idle.get(base_url)
        while idle and idle[-1].idle_until > self._loop.time():
            if not (connection := idle.pop()).transport.is_closing():
                return connection
        return None

    async def connect(self, base_url: str) -> Connection:
        try:
            url = URL(base_url)
            tls = self.tls if url.scheme == "https" else None
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                _, connection = await self._loop.create_connection(
                    lambda: Connection(base_url, url), url.raw_host or "", url.port or 0, ssl=tls
                )
        except TimeoutError:
            raise Unreachable(f"no connection within {CONNECT_TIMEOUT_S:g} s") from None
        except (OSError, ValueError) as error:
            if own := _local_error(error):
                raise OutOfResources(f"kvfold cannot open a connection: {own.strerror}") from None
            kind = BadCertificate if isinstance(error, ssl.CertificateError) else Unreachable
            raise kind(f"cannot connect: {str(error) or type(error).__name__}") from None
        return connection

    def release(self, connection: Connection) -> None:
        """Keep the connection for reuse, or close it, which makes the pod abort the request."""
        connection.on_deadline = None
        connection.wake()
        if connection.can_be_reused() and not self._sweeping.cancelled():
            connection.idle_until = self._loop.time() + KEEPALIVE_S
            self._idle.setdefault(connection.base_url, []).append(connection)
        else:
            connection.transport.abort()

    async def fetch(
        self,
        base_url: str,
        path: str,
        authorization: str | None,
        max_bytes: int,
        json: bytes = b"",
        more_headers: Headers | None = None,
    ) -> tuple[int, bytes]:
        """Return the status and whole body of a GET, or with `json`, of a POST."""
        headers = [(b"content-type", b"application/json")] if json else []
        headers += more_headers or ()
        if authorization:
            headers.append((b"authorization", authorization.encode("latin-1")))
        if idle := self.take_idle(base_url):
            try:
                return await self._fetch(idle, path, headers, max_bytes, json)
            except NoReply:  # the pod may only have closed an idle connection
                if json:
                    raise
        return await self._fetch(await self.connect(base_url), path, headers, max_bytes, json)

    async def options(self, base_url: str, path: str, headers: Headers) -> Headers:
        """Return the headers of the reply to an OPTIONS request."""
        reply = await self.connect(base_url)
        try:
            reply.request(b"OPTIONS", path.encode(), headers, b"")
            while not reply.status:
                await reply.wait_for_data()
            return reply.headers
        finally:
            self.release(reply)

    async def _fetch(
        self, reply: Connection, path: str, headers: Headers, max_bytes: int, json: bytes
    ) -> tuple[int, bytes]:
        page = bytearray()
        try:
            reply.request(b"POST" if json else b"GET", path.encode(), headers, json)
            while True:
                page += reply.take()
                if len(page) > max_bytes:
                    raise BrokenReply(f"it answered with over {max_bytes} bytes")
                if reply.is_whole:
                    return reply.status, bytes(page)
                await reply.wait_for_data()
        finally:
            self.release(reply)

    def close(self) -> None:
        self._sweeping.cancel()
        self._close_idle(float("inf"))

    def _sweep(self) -> None:
        self._sweeping = self._loop.call_later(KEEPALIVE_S, self._sweep)
        self._close_idle(self._loop.time())

    def _close_idle(self, now: float) -> None:
        for base_url, idle in list(self._idle.items()):
            for connection in idle:
                if connection.idle_until <= now:
                    connection.transport.abort()
            idle[:] = [connection for connection in idle if connection.idle_until > now]
            if not idle:
                del self._idle[base_url]


def _local_error(error: Exception) -> OSError | None:
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return error
    try:
        # Lacking a descriptor, a name lookup fails with some other error. Lacking ports, so does
        # a connection, with one that a pod's wrong address gives too.
        with socket.socket() as trial:
            trial.bind(("127.0.0.1", 0))
    except OSError as own:
        return own if own.errno in (*_EXHAUSTED, errno.EADDRINUSE) else None
    return None
