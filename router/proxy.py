"""Passing one request to a pod and its reply back: exact bytes, unbuffered, with back-pressure."""

import asyncio
import ssl
from collections.abc import Iterable, Mapping
from typing import Protocol
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError
from starlette.types import Receive, Scope, Send
from yarl import URL

CONNECT_TIMEOUT_S = 5.0
KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5 s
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
    """The pod failed part-way. The client's connection must end without a clean finish."""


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
            force_close=not keep_alive,
            keepalive_timeout=KEEPALIVE_S if keep_alive else None,
        ),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    )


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
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise Unreachable(error) from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NoReply(error) from None

    async with reply:  # left early, it closes the connection, which is how the pod learns to stop
        listener.on_status(reply.status)
        headers = _without(reply.raw_headers, _NOT_TO_THE_CLIENT)
        headers += [(k.encode(), quote(v, ":/[]@").encode()) for k, v in reply_headers.items()]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        try:
            async for chunk in reply.content.iter_any():
                listener.on_chunk(chunk)
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise BrokenReply(type(error).__name__) from None
    await send({"type": "http.response.body"})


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
