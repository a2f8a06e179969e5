"""The fast paths that a route takes while it replies."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from ....cext.net.headers import message
from ....cext.net.replies import ChunkWriter, framed
from ..relay import Edit
from ..upstream import Connection, Headers
from .connection import CONNECTION, ClientConnection
from .internals import DIRECT_CYCLE, RequestResponseCycle


class UnlessClientLeaves:
    """A `with` block that ends quietly when the client leaves. Read the body before entering it."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._connection: ClientConnection | None = scope.get(CONNECTION)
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
    connection = cycle.scope.get(CONNECTION)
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
    if type(cycle) is not DIRECT_CYCLE or cycle.access_log:
        return None
    return None if cycle.flow.write_paused or cycle.disconnected else cycle


async def relay_rest(
    pod: Connection, send: Send, on_chunk: Callable[[bytes], None], edit: Edit | None
) -> None:
    """Send the rest of a reply whose start the client has. Raises `upstream.HttpError`.

    Nothing is buffered. `on_chunk` sees each chunk before `edit` and the client do.
    """
    is_whole = False
    while not is_whole:
        if not pod.has_data():
            await pod.wait_for_data(chunk_writer(send, on_chunk, edit))
        chunk, is_whole = pod.take(), pod.is_whole
        if chunk:
            on_chunk(chunk)
        if edit:
            chunk = edit(chunk, is_whole)
        if chunk or is_whole:
            await send({"type": "http.response.body", "body": chunk, "more_body": not is_whole})


def chunk_writer(
    send: Send,
    on_chunk: Callable[[bytes], None],
    edit: Edit | None = None,
) -> ChunkWriter | None:
    """Return what writes a reply's next chunks without a task, until a write would block."""
    cycle: Any = _writable_cycle(send)
    if not (cycle and cycle.chunked_encoding and (connection := cycle.scope.get(CONNECTION))):
        return None
    connection.writer = writer = ChunkWriter(cycle.transport.write, on_chunk, edit)
    return None if cycle.transport.is_closing() else writer
