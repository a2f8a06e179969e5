"""Passing one request to a pod and its reply back: exact bytes, unbuffered, with back-pressure."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Protocol
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from .upstream import Connection, Headers, Pool

RANK_HEADER = b"x-data-parallel-rank"
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_NOT_TO_THE_POD = _HOP_BY_HOP | {b"host", b"content-length", b"expect", RANK_HEADER}
_NOT_TO_THE_CLIENT = _HOP_BY_HOP | {b"date", b"server", b"x-kvfold-pod", b"x-kvfold-hit-tokens"}


class Listener(Protocol):
    """Is told of each part of a reply before the client is."""

    def on_status(self, status: int) -> None: ...
    def on_chunk(self, chunk: bytes) -> None: ...


async def relay(
    pool: Pool,
    pod_url: str,
    scope: Scope,
    body: bytes,
    send: Send,
    *,
    may_reuse: bool,
    dp_rank: int | None,
    reply_headers: Headers,
    listener: Listener,
) -> None:
    """Raises `upstream.HttpError`."""
    headers = _without(scope["headers"], _NOT_TO_THE_POD)
    if dp_rank is not None:
        headers.append((RANK_HEADER, b"%d" % dp_rank))
    target = quoted(scope["path"], "/")
    if scope["query_string"]:
        target += b"?" + scope["query_string"]
    method = scope["method"].encode()
    reply = await pool.request(pod_url, method, target, headers, body, may_reuse=may_reuse)
    try:
        headers = _without(reply.headers, _NOT_TO_THE_CLIENT) + reply_headers
        listener.on_status(reply.status)
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        more_body = True
        while more_body:
            while not reply.has_news():
                await reply.more(_shortcut(reply, send, listener))
            chunk, more_body = reply.take(), not reply.is_whole
            if chunk:
                listener.on_chunk(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": more_body})
    finally:
        pool.release(reply)


def _shortcut(reply: Connection, send: Send, listener: Listener) -> Callable[[], bool] | None:
    """Bare uvicorn's `send` waits only for a slow client, so until then it needs no task."""
    flow = getattr(getattr(send, "__self__", None), "flow", None)
    if flow is None or not hasattr(flow, "write_paused"):
        return None

    def pass_on() -> bool:
        if flow.write_paused:
            return False
        listener.on_chunk(chunk := reply.take())
        for _ in send({"type": "http.response.body", "body": chunk, "more_body": True}).__await__():
            raise RuntimeError("uvicorn waited for a client that was not slow")
        return True

    return pass_on


async def unless_client_leaves(work: Awaitable[None], receive: Receive) -> None:
    """Do the work, but cancel it as soon as the client has gone. The body has been read."""

    async def watch() -> None:
        await receive()
        cut_off.reschedule(0)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as cut_off:
            watching = asyncio.create_task(watch())
            try:
                await work
            finally:
                watching.cancel()


@lru_cache(maxsize=2048)
def quoted(text: str, safe: str) -> bytes:
    return quote(text, safe).encode()


def _without(headers: Headers, names: frozenset[bytes]) -> Headers:
    """The headers' names are in lower case."""
    for name, value in headers:
        if name == b"connection" and value.lower() != b"keep-alive":
            names = names.union(value.lower().replace(b" ", b"").split(b","))
    return [header for header in headers if header[0] not in names]
