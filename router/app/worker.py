"""One worker: it takes connections, and carries their requests with the main process's help."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from importlib.metadata import version
from typing import NamedTuple

from starlette.datastructures import State

from ...config import ConfigError, Settings
from ..net import tls
from ..net.acceptor import ConnectionCounts
from ..net.upstream import ConnectionPool
from ..rendering.renderer import Renderer
from ..workers.counts import RemoteCounts
from ..workers.fleet import RemoteFleet, RemoteOwners
from ..workers.link import Link
from ..workers.quotas import RemoteQuotas
from ..workers.reports import Report
from ..workers.router import RemoteRouter
from ..workers.routes import RemoteRoutes
from .app import create_worker_app
from .http import serving_http
from .request_parts import Shared, add_request_parts

log = logging.getLogger(__name__)

TOKENIZER_S = 10.0  # for which a replacement leaves connections to the others while it loads


class Start(NamedTuple):
    """What the main process tells a new worker. Secrets thus stay out of its command line."""

    settings: Settings
    admin_key: str
    workers: int
    first_number: int  # of its requests
    place: int  # in the file of `ConnectionCounts`
    is_replacement: bool


async def run_worker(
    end: socket.socket,
    listener: socket.socket,
    counts_file: int,
    drain: asyncio.Event,
    on_settings: Callable[[Settings], None] = lambda _: None,
) -> None:
    """Serve until `drain` is set, here or by the main process. If that dies, end at once."""
    link = Link()
    link.handlers["drain"] = drain.set
    await link.open(end)
    serving = asyncio.create_task(_serve(link, listener, counts_file, drain, on_settings))
    orphaned = asyncio.create_task(link.closed.wait())
    try:
        await asyncio.wait([serving, orphaned], return_when=asyncio.FIRST_COMPLETED)
        if not link.closed.is_set():
            await serving
    finally:
        link.close()
        await orphaned


async def _serve(
    link: Link,
    listener: socket.socket,
    counts_file: int,
    drain: asyncio.Event,
    on_settings: Callable[[Settings], None],
) -> None:
    if (theirs := await link.ask("version")) != version("kvfold"):
        raise ConfigError(f"kvfold {theirs} runs, but another release is installed; restart it")
    start: Start = await link.call("start")
    on_settings(settings := start.settings)
    app = create_worker_app(RemoteRoutes(link))
    async with AsyncExitStack() as stack:
        await _add_parts(link, start, parts := app.state, stack)
        parts.reloader.steps.append(lambda new: lambda: on_settings(new))
        give_up_at = time.monotonic() + TOKENIZER_S
        while start.is_replacement and parts.renderer.not_ready() and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

        async def join() -> None:
            if (newest := await link.call("join")) != settings:
                await parts.reloader.apply(newest)

        async def reload(new: Settings) -> None:
            try:
                await parts.reloader.apply(new)
            except ConfigError as error:  # a file has changed since the main process read it
                log.error("a worker cannot reload, and makes way for a new one: %s", error)
                drain.set()

        link.handlers |= {"reload": reload, "report": lambda: _report(parts)}
        counts = ConnectionCounts(counts_file, start.place)
        async with serving_http(settings, app, listener, join, counts):
            await drain.wait()


async def _add_parts(link: Link, start: Start, state: State, stack: AsyncExitStack) -> None:
    pool = stack.enter_context(closing(ConnectionPool(tls.for_pods(start.settings))))
    renderer = stack.enter_context(closing(Renderer(start.settings, pool)))
    fleet, router = RemoteFleet(link, renderer.prepare), RemoteRouter(link)
    shared = Shared(
        fleet, router, RemoteOwners(link, fleet), RemoteQuotas(link), RemoteCounts(link)
    )
    own = {"workers": start.workers, "first_number": start.first_number}
    await add_request_parts(
        start.settings, state, stack, shared, pool, renderer, start.admin_key, **own
    )
    stack.callback(asyncio.create_task(router.report_output()).cancel)
    stack.callback(state.counts.flush)
    await fleet.refresh()


def _report(parts: State) -> Report:
    parts.counts.flush()
    renderer = parts.renderer
    return Report(renderer.status(), renderer.not_ready(), parts.buffers.used, time.process_time())
