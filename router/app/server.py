"""Running the application on uvicorn."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI

from ...config import ConfigError, Settings, addresses
from ..net import tls
from ..net.uvicorn_adapter import ClientConnection
from .app import create_app

log = logging.getLogger(__name__)

WIND_UP_S = 5  # after the drain, for requests whose connections were cut to end
TLS_LINGER_S = 2.0  # an idle client never answers the end of TLS, for which uvloop waits 30 s
KEEPALIVE_S = 75  # longer than clients and load balancers keep an idle connection


class _Server(uvicorn.Server):
    """A server that leaves signals to its caller, says when it is up, and drops stalled clients."""

    def __init__(self, config: uvicorn.Config, settings: Settings) -> None:
        super().__init__(config)
        self._drain_s, self._client_timeout_s = settings.drain_s, settings.client_timeout_s
        self.up = asyncio.get_running_loop().create_future()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.up.set_result(None)

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second."""
        if counter % 10 == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, ClientConnection):
                    connection.check_deadline(now, self._client_timeout_s)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._drain_s, self._cut_connections)
        reaping = asyncio.create_task(self._reap_closed_tls())
        await super().shutdown(sockets)
        timer.cancel()
        reaping.cancel()

    async def _reap_closed_tls(self) -> None:
        while self.config.ssl:
            closed = [
                c.transport for c in self.server_state.connections if c.transport.is_closing()
            ]
            await asyncio.sleep(TLS_LINGER_S if closed else TLS_LINGER_S / 10)
            for transport in closed:
                transport.abort()

    def _cut_connections(self) -> None:
        """Their requests then end as if the clients had left."""
        if connections := list(self.server_state.connections):
            log.warning("cutting %d connections; see the setting `drain_s`", len(connections))
        for connection in connections:
            connection.transport.abort()


@contextlib.asynccontextmanager
async def serving(settings: Settings, app: FastAPI | None = None) -> AsyncIterator[str]:
    """Serve for the length of the block, which gets the base URL. Port 0 picks a free one."""
    app = app or create_app(settings)
    config = uvicorn.Config(
        app,
        lifespan="off",  # it is run below, so that its errors reach the caller
        http=ClientConnection,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEPALIVE_S,
        timeout_graceful_shutdown=int(settings.drain_s) + WIND_UP_S,
    )
    config.load()
    config.ssl = tls.for_clients(settings)
    with _listen(settings.host, settings.port, settings.client_timeout_s) as listener:
        address = addresses.join(settings.host, listener.getsockname()[1])
        url = f"{'https' if config.ssl else 'http'}://{address}"
        server = _Server(config, settings)
        async with app.router.lifespan_context(app):
            running = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.wait([server.up, running], return_when=asyncio.FIRST_COMPLETED)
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
    # Connections inherit these. Only the kernel sees that a client has stopped reading, since its
    # buffers take minutes of a stream.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = max(1, int(1000 * client_timeout_s))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener
