"""An HTTP/1.1 client for pods. It adds nothing, decodes nothing and follows nothing.

It is on every request's path, so it does far less than a general client. No error's message quotes
a request or a reply. What goes into a request must already be valid HTTP.
"""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable
from typing import Any

import httptools
from yarl import URL

CONNECT_TIMEOUT_S = 6.0  # a health probe times out sooner, and counts that as no answer
KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5 s
# A host that has vanished sends no reset. These find that out in about a minute, where they exist.
TCP_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
MAX_FRAMING = 256 << 10  # bytes in a row that are not of the body
MAX_UNREAD = 64 << 10  # beyond this, reading from the pod is paused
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


class Connection(asyncio.Protocol):
    """A connection to a pod, for one request at a time. The parser calls the `on_` methods."""

    def __init__(self, base_url: str, url: URL) -> None:
        self.base_url = base_url
        self.idle_until = 0.0
        self.status = 0
        self.headers: Headers = []  # their names in lower case
        self.is_whole = True  # the reply has all come, though some may be unread
        self._loop = asyncio.get_running_loop()
        self._base_path = url.raw_path.rstrip("/").encode()
        self._host = url.raw_authority.encode()
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self._unread = self._framing = 0
        self._has_received = self._keeps_alive = False
        self._error: HttpError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._on_chunk: Callable[[bytes], bool] | None = None

    def request(self, method: bytes, target: bytes, headers: Headers, body: bytes) -> None:
        lines = [b"%b %b%b HTTP/1.1" % (method, self._base_path, target), b"host: " + self._host]
        lines += map(b": ".join, headers)
        if body or method != b"GET":
            lines.append(b"content-length: %d" % len(body))
        self.status, self.headers, self._framing = 0, [], 0
        self.is_whole = self._has_received = self._keeps_alive = False
        if self.transport.is_closing():
            self.fail("the connection was closed")
        else:
            self.transport.writelines((b"\r\n".join(lines), b"\r\n\r\n", body))

    def wait_for_data(
        self, on_chunk: Callable[[bytes], bool] | None = None
    ) -> "asyncio.Future[None]":
        """Return a future that is done when more of the reply, or an error, has come.

        `on_chunk` is first offered each chunk but the last. If it returns True, it has taken the
        chunk, and the reader is not woken.
        """
        if self._error:
            raise self._error
        self._waiter, self._on_chunk = self._loop.create_future(), on_chunk
        return self._waiter

    def take(self) -> bytes:
        """Return the bytes of the body that have come since the last call."""
        chunk = b"".join(self._chunks)
        self._chunks.clear()
        if self._unread > MAX_UNREAD and not self.transport.is_closing():
            self.transport.resume_reading()
        self._unread = 0
        return chunk

    def has_data(self) -> bool:
        return self.is_whole or bool(self._chunks)

    def fail(self, cause: str, kind: type[HttpError] | None = None) -> None:
        """Close the connection. The reader of an unfinished reply gets an error after its data."""
        if not (self.is_whole or self._error):
            self._error = (kind or (BrokenReply if self._has_received else NoReply))(cause)
        self.transport.abort()
        self._wake()

    def forget_reader(self) -> None:
        self._waiter = self._on_chunk = None

    def can_be_reused(self) -> bool:
        """Return whether both ways are idle. A pod may reply before it has read the request."""
        is_quiet = self._keeps_alive and not (self._chunks or self.transport.is_closing())
        return is_quiet and not self.transport.get_write_buffer_size()

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        made = transport.get_extra_info("socket")
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in TCP_KEEPALIVE.items():
            if hasattr(socket, option):
                made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def data_received(self, data: bytes) -> None:
        if self.is_whole or self._error:
            return self.fail("it sent what nobody asked for")
        self._has_received = True
        before = len(chunks := self._chunks)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.fail("it is not valid HTTP")
        if self._on_chunk and chunks and not self.is_whole and self._on_chunk(b"".join(chunks)):
            self._framing = 0
            return chunks.clear()
        self._framing = 0 if len(chunks) > before else self._framing + len(data)
        if self._framing > MAX_FRAMING:
            return self.fail("its headers are too long")
        self._unread += len(data) if chunks else 0
        if self._unread > MAX_UNREAD:
            self.transport.pause_reading()
        return self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = None  # it refers back to this
        framing = {b"content-length", b"transfer-encoding"}
        if self.status and not (error or self._error) and framing.isdisjoint(dict(self.headers)):
            self.is_whole = True
        self.fail("the connection was " + ("reset" if error else "closed"))

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise ValueError

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status < 600:
            raise ValueError
        if status < 200:  # the real reply follows
            self.headers.clear()
        else:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self.is_whole, self._keeps_alive = True, self._parser.should_keep_alive()

    def _wake(self) -> None:
        self._on_chunk = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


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
        connection.forget_reader()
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
