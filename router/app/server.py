"""Listens on the gateway's port, and serves the application there."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI

from ...config import ConfigError, Settings, addresses
from ..net import tls
from ..net.uvicorn_adapter import create_server
from .app import create_app

START_POLL_S = 0.001


@contextlib.asynccontextmanager
async def serving(settings: Settings, app: FastAPI | None = None) -> AsyncIterator[str]:
    """Serve for the length of the block, and yield the base URL. Port 0 picks a free one."""
    app = app or create_app(settings)
    server = create_server(app, settings)
    with _listen(settings.host, settings.port, settings.client_timeout_s) as listener:
        address = addresses.join(settings.host, listener.getsockname()[1])
        url = f"{'https' if settings.tls_cert else 'http'}://{address}"

        def prepare(new: Settings) -> Callable[[], None]:
            context = tls.for_clients(new)

            def commit() -> None:
                server.configure(new, context)
                _set_user_timeout(listener, new.client_timeout_s)

            return commit

        async with app.router.lifespan_context(app):  # here, so that its errors reach the caller
            app.state.reloader.steps.append(prepare)
            running = asyncio.create_task(server.serve([listener]))
            try:
                while not (server.started or running.done()):  # noqa: ASYNC110 (it has no event)
                    await asyncio.sleep(START_POLL_S)
                if not server.started:
                    raise RuntimeError("the server did not start; see the log")
                yield url
            finally:
                server.should_exit = True
                await running


def _listen(host: str, port: int, client_timeout_s: float) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit both
    _set_user_timeout(listener, client_timeout_s)
    return listener


def _set_user_timeout(listener: socket.socket, client_timeout_s: float) -> None:
    """Only the kernel sees a client stop reading, since its buffers take minutes of a stream."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = max(1, int(1000 * client_timeout_s))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
