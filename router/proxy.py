"""Passing one request to a pod and its reply back: exact bytes, unbuffered, with back-pressure."""

import asyncio
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from .upstream import Headers, Pool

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
                await reply.more(_shortcut(send, listener))
            chunk, more_body = reply.take(), not reply.is_whole
            if chunk:
                listener.on_chunk(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": more_body})
    finally:
        pool.release(reply)


def _shortcut(send: Send, listener: Listener) -> Callable[[bytes], bool] | None:
    """Writes a chunk as bare uvicorn's `send` would. None for any other server, or middleware."""
    try:
        cycle = send.__self__  # type: ignore[attr-defined]
        flow, write, on_chunk = cycle.flow, cycle.transport.write, listener.on_chunk
        if not cycle.chunked_encoding or flow.write_paused or cycle.disconnected:
            return None
    except AttributeError:
        return None

    def pass_on(chunk: bytes) -> bool:
        if flow.write_paused or cycle.disconnected:
            return False
        on_chunk(chunk)
        write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        return True

    return pass_on


class UnlessClientLeaves:
    """A block that ends quietly as soon as the client has gone. The body has been read."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._has_left = False

    def __enter__(self) -> None:
        self._task: Any = asyncio.current_task()
        self._watching = asyncio.get_running_loop().create_task(self._watch())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._watching.cancel()
        return self._has_left and not self._task.uncancel() and kind is asyncio.CancelledError

    async def _watch(self) -> None:
        await self._receive()
        self._has_left = True
        self._task.cancel()


@lru_cache(maxsize=2048)
def quoted(text: str, safe: str) -> bytes:
    return quote(text, safe).encode()


def _without(headers: Headers, names: frozenset[bytes]) -> Headers:
    """The headers' names are in lower case."""
    for name, value in headers:
        if name == b"connection" and value.lower() != b"keep-alive":
            names = names.union(value.lower().replace(b" ", b"").split(b","))
    return [header for header in headers if header[0] not in names]
