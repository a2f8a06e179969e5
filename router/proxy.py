"""Passing one request to a pod and its reply back: exact bytes, unbuffered, with back-pressure."""

import asyncio
import re
import socket
import ssl
from collections.abc import Iterable, Mapping
from typing import Any, Protocol
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError
from starlette.types import Receive, Scope, Send
from yarl import URL

CONNECT_TIMEOUT_S = 5.0
KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5 s
# A host that has vanished sends no reset. These find that out in about a minute, where they exist.
TCP_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
LONGEST_HEADER = 64 << 10
FRAMING_CHECK_S = 1.0
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
RANK_HEADER = b"x-data-parallel-rank"
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_NOT_TO_THE_POD = _HOP_BY_HOP | {b"host", b"content-length", b"expect", RANK_HEADER}
_NOT_TO_THE_CLIENT = _HOP_BY_HOP | {b"date", b"server", b"x-kvfold-pod", b"x-kvfold-hit-tokens"}

Headers = list[tuple[bytes, bytes]]


class NoReply(Exception):
    """The pod sent not one byte, so another may be tried."""


class Unreachable(NoReply):
    """The request never got there."""


class BrokenReply(Exception):
    """The pod failed part-way, or did not speak HTTP. The client must not see a clean finish."""


class Listener(Protocol):
    """Is told of each part of a reply before the client is."""

    def on_status(self, status: int) -> None: ...
    def on_chunk(self, chunk: bytes) -> None: ...


def open_session(trust: ssl.SSLContext, keep_alive: bool = True) -> aiohttp.ClientSession:
    """A client that adds nothing, decodes nothing and remembers nothing."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0,
            ssl=trust,
            socket_factory=_socket,
            force_close=not keep_alive,
            keepalive_timeout=KEEPALIVE_S if keep_alive else None,
        ),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        max_field_size=LONGEST_HEADER,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    )


def _socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in TCP_KEEPALIVE.items():
        if hasattr(socket, option):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return made


async def relay(
    session: aiohttp.ClientSession,
    pod_url: str,
    scope: Scope,
    body: bytes,
    send: Send,
    *,
    dp_rank: int | None,
    reply_headers: Mapping[str, str],
    listener: Listener,
) -> None:
    headers = _without(scope["headers"], _NOT_TO_THE_POD)
    if dp_rank is not None:
        headers.append((RANK_HEADER, b"%d" % dp_rank))
    query = "?" + scope["query_string"].decode("latin-1") if scope["query_string"] else ""
    try:
        reply = await session.request(
            scope["method"],
            URL(pod_url + quote(scope["path"]) + query, encoded=True),
            data=body or None,
            headers=[(name.decode(), value.decode(errors="replace")) for name, value in headers],
            skip_auto_headers=("Content-Type",),
            allow_redirects=False,
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _failure(error) from None

    async with reply:  # left early, it closes the connection, which is how the pod learns to stop
        headers = _without(reply.raw_headers, _NOT_TO_THE_CLIENT)
        if not 200 <= reply.status < 600 or _CONTROL.search(b"".join(v for _, v in headers)):
            raise BrokenReply("its status or a header is not valid HTTP")
        headers += [(k.encode(), quote(v, ":/[]@").encode()) for k, v in reply_headers.items()]
        listener.on_status(reply.status)
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        check = _FramingCheck(reply)
        try:
            async for chunk in reply.content.iter_any():
                listener.on_chunk(chunk)
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise BrokenReply(type(error).__name__) from None
        finally:
            check.timer.cancel()
    await send({"type": "http.response.body"})


def _failure(error: Exception) -> Exception:
    """aiohttp's own messages may quote the client's query, or the reply."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return Unreachable(error)
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return Unreachable(f"no connection within {CONNECT_TIMEOUT_S:g} s")
    is_cut = isinstance(error, aiohttp.ServerDisconnectedError) and type(error.message) is not str
    if is_cut or isinstance(error, aiohttp.ClientResponseError):
        return BrokenReply("its head is cut short, or is not HTTP")
    return NoReply(type(error).__name__)


class _FramingCheck:
    """At a malformed chunk aiohttp closes the connection, but leaves the body's reader waiting."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._body = reply.content
        self._protocol = reply.connection.protocol if reply.connection else None
        self._check()

    def _check(self) -> None:
        has_failed = self._protocol is not None and self._protocol.exception()
        if has_failed and not self._body.is_eof():
            self._body.set_exception(aiohttp.ClientPayloadError())
        self.timer = asyncio.get_running_loop().call_later(FRAMING_CHECK_S, self._check)


async def unless_client_leaves(work: "asyncio.Task[None]", receive: Receive) -> None:
    """Wait for the work, or cancel it as soon as the client has gone. The body has been read."""
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        work.cancel()
    if work.done() and not work.cancelled():
        work.result()


def _without(headers: Iterable[tuple[bytes, bytes]], names: frozenset[bytes]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    listed = b",".join(value for name, value in lowered if name == b"connection")
    names |= set(listed.lower().replace(b" ", b"").split(b","))
    return [(name, value) for name, value in lowered if name not in names]
