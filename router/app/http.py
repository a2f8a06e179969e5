"""Serves an application on a listening socket."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from fastapi import FastAPI

from ...config import Settings
from ..net import tls
from ..net.acceptor import ConnectionCounts
from ..net.uvicorn_adapter.server import create_server

START_POLL_S = 0.001


@contextlib.asynccontextmanager
async def serving_http(
    settings: Settings,
    app: FastAPI,
    listener: socket.socket,
    before: Callable[[], Awaitable[None]] | None = None,
    counts: ConnectionCounts | None = None,
) -> AsyncIterator[None]:
    """Serve for the length of the block, and then drain. The application's parts must be running.

    `before` runs once a reload would reach the server, and before that takes a connection.
    """
    server = create_server(app, settings, counts)
    app.state.reloader.steps.append(
        lambda new: partial(server.configure, new, tls.for_clients(new))
    )
    if before:
        await before()
    running = asyncio.create_task(server.serve([listener]))
    try:
        while not (server.started or running.done()):  # noqa: ASYNC110 (it has no event)
            await asyncio.sleep(START_POLL_S)
        if not server.started:
            raise RuntimeError("the server did not start; see the log")
        yield
    finally:
        server.should_exit = True
        await running
