"""The routes that only the main process can answer. A worker passes them on, message by message."""

import itertools
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .link import Link

PIECE_BYTES = 256 << 10  # of a reply, such as a snapshot; requests wait behind each piece
_OF_HTTP = "type asgi http_version method scheme path raw_path query_string headers client server"


class RemoteRoutes:
    """An ASGI application. A body is read, and a reply is made, only as fast as they are taken."""

    def __init__(self, link: Link) -> None:
        self._link, self._numbers = link, itertools.count()
        self._open: dict[int, tuple[Receive, Send]] = {}
        link.handlers |= {"receive": self._receive, "send": self._send}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open[number := next(self._numbers)] = receive, send
        try:
            await self._link.call("route", number, {key: scope[key] for key in _OF_HTTP.split()})
        finally:
            del self._open[number]

    async def _receive(self, number: int) -> Message:
        return (
            await self._open[number][0]() if number in self._open else {"type": "http.disconnect"}
        )

    async def _send(self, number: int, message: Message) -> None:
        if number in self._open:
            await self._open[number][1](message)


def serve_routes(link: Link, app: ASGIApp, before: Callable[[str], Awaitable[None]]) -> None:
    """Have `app` answer what that worker passes on. `before` gets each request's path."""

    async def send(number: int, message: Message) -> None:
        if "body" in message:
            body = memoryview(message["body"])
            while len(body) > PIECE_BYTES:
                piece, body = bytes(body[:PIECE_BYTES]), body[PIECE_BYTES:]
                await link.call("send", number, {**message, "body": piece, "more_body": True})
            message = {**message, "body": bytes(body)}
        await link.call("send", number, message)

    async def route(number: int, scope: Scope) -> None:
        await before(scope["path"])
        await app(scope, partial(link.call, "receive", number), partial(send, number))

    link.handlers["route"] = route
