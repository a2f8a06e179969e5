"""Listens on the gateway's port, and serves there: in this process, or through workers."""

import contextlib
import socket
from collections.abc import AsyncIterator
from functools import partial

from fastapi import FastAPI

from ...config import Settings, addresses
from ..net import tls
from ..net.listener import listen, set_options
from .app import create_app
from .http import serving_http
from .supervisor import StartWorker, Supervisor


@contextlib.asynccontextmanager
async def serving(
    settings: Settings,
    app: FastAPI | None = None,
    listener: socket.socket | None = None,
    workers: tuple[int, StartWorker] | None = None,
) -> AsyncIterator[str]:
    """Serve for the length of the block, and yield the base URL. Port 0 picks a free one.

    A `listener` is closed before the drain. `workers` has their number, and what starts one.
    """
    app = app or create_app(settings, has_workers=workers is not None)
    tls.for_clients(settings)  # so that a bad certificate is refused before anything starts
    with listener or listen(settings) as listener:
        set_options(listener, settings)
        address = addresses.join(settings.host, listener.getsockname()[1])
        async with app.router.lifespan_context(app):  # here, so that its errors reach the caller
            app.state.reloader.steps.append(partial(_prepare, listener))
            if workers:
                running = Supervisor(settings, app, *workers).running(listener)
            else:
                running = serving_http(settings, app, listener)
            async with running:
                yield f"{'https' if settings.tls_cert else 'http'}://{address}"


def _prepare(listener: socket.socket, settings: Settings) -> partial[None]:
    tls.for_clients(settings)  # so that no worker is told of a bad certificate
    return partial(set_options, listener, settings)
