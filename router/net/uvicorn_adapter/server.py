"""Starts uvicorn's server, checks its clients' deadlines, and drains it."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ....config import Settings
from .. import tls
from ..acceptor import Acceptor, ConnectionCounts
from ..listener import BACKLOG
from .connection import KEEPALIVE_S, ClientConnection
from .internals import MISSING

log = logging.getLogger(__name__)

AFTER_DRAIN_S = 5  # after the drain, for requests whose connections were cut to end
TLS_LINGER_S = 2.0  # an idle client never answers the end of TLS, for which uvloop waits 30 s
LAST_REQUEST_S = 1.0  # for which a stop waits on a connection that is between requests


def create_server(
    app: ASGIApp, settings: Settings, counts: ConnectionCounts | None = None
) -> "PlainServer":
    """Return a server for the application. Its caller handles signals, and runs the lifespan.

    With `counts`, it shares its listener with other workers.
    """
    context = tls.for_clients(settings)
    options: dict[str, Any] = {
        "backlog": BACKLOG,
        "lifespan": "off",
        "ws": "none",
        "log_config": None,
        "log_level": "warning",
        "access_log": False,
        "proxy_headers": False,
        "timeout_keep_alive": KEEPALIVE_S,
        "timeout_graceful_shutdown": int(settings.drain_s) + AFTER_DRAIN_S,
    }
    if MISSING:
        log.warning(
            "uvicorn %s lacks %s, so kvfold serves plain ASGI: requests cost more CPU, slow "
            "uploads are not cut after `client_timeout_s`, headers have no size limit, a request "
            "that offers an upgrade may lose its body, workers share connections unevenly, "
            "and a stop may outlast `drain_s`; "
            "install an earlier uvicorn or a later kvfold",
            uvicorn.__version__,
            ", ".join(MISSING),
        )
        options |= {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}
        return PlainServer(uvicorn.Config(app, **options))
    config = uvicorn.Config(app, http=ClientConnection, **options)
    config.load()
    config.ssl = context
    return _Server(config, settings, counts)


class PlainServer(uvicorn.Server):
    def configure(self, settings: Settings, context: ssl.SSLContext | None) -> None:
        """Take over reloaded settings. New connections get the certificate in `context`."""
        self.config.timeout_graceful_shutdown = int(settings.drain_s) + AFTER_DRAIN_S
        if context and self.config.ssl:
            tls.hand_over(self.config.ssl, context)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _Server(PlainServer):
    """Also drops stalled clients, and cuts the connections that outlast `drain_s`."""

    def __init__(
        self, config: uvicorn.Config, settings: Settings, counts: ConnectionCounts | None
    ) -> None:
        super().__init__(config)
        self._drain_s, self._client_timeout_s = settings.drain_s, settings.client_timeout_s
        self._counts = counts
        self._acceptor: Acceptor | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if not (self._counts and sockets):
            return await super().startup(sockets)
        await super().startup([])
        config, state = self.config, self.server_state
        connection: Callable[..., asyncio.Protocol] = config.http_protocol_class
        protocol = partial(connection, config=config, server_state=state, app_state={})
        self._acceptor = Acceptor(sockets[0], self._counts, state.connections, protocol, config.ssl)
        return self.servers.append(self._acceptor)  # type: ignore[arg-type]

    def configure(self, settings: Settings, context: ssl.SSLContext | None) -> None:
        super().configure(settings, context)
        self._drain_s, self._client_timeout_s = settings.drain_s, settings.client_timeout_s

    async def on_tick(self, counter: int) -> bool:
        """Check the clients' deadlines each second. uvicorn calls this ten times a second."""
        if self._acceptor:
            self._acceptor.show_count()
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
        await self._hear_last_requests()
        await super().shutdown(sockets)
        timer.cancel()
        reaping.cancel()

    async def _hear_last_requests(self) -> None:
        """Stop accepting, and let requests arrive that are on their way. uvicorn would cut them."""
        for server in self.servers:
            server.close()
        state, give_up_at = self.server_state, time.monotonic() + LAST_REQUEST_S
        state.default_headers = [*state.default_headers, (b"connection", b"close")]
        await asyncio.sleep(0)  # for those that have just been accepted
        while time.monotonic() < give_up_at:
            cycles = [
                each.cycle for each in state.connections if isinstance(each, ClientConnection)
            ]
            for cycle in filter(None, cycles):
                cycle.default_headers = state.default_headers
            # A connection is not known until its handshake ends.
            is_all_known = not (self._acceptor.opening if self._acceptor else self.config.ssl)
            if is_all_known and all(cycle and not cycle.response_complete for cycle in cycles):
                return
            await asyncio.sleep(LAST_REQUEST_S / 50)

    async def _reap_closed_tls(self) -> None:
        while self.config.ssl:
            closed = [
                c.transport for c in self.server_state.connections if c.transport.is_closing()
            ]
            await asyncio.sleep(TLS_LINGER_S if closed else TLS_LINGER_S / 10)
            for transport in closed:
                transport.abort()

    def _cut_connections(self) -> None:
        """Abort all connections, so that their requests end as if the clients had left."""
        if connections := list(self.server_state.connections):
            log.warning("cutting %d connections; see the setting `drain_s`", len(connections))
        for connection in connections:
            connection.transport.abort()
