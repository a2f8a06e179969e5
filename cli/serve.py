"""`kvfold serve`."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from ..config import ConfigError, Settings, load_settings
from . import logs, options
from .process import (
    RESTART_SIGNAL,
    allow_many_files,
    check_files,
    collect_less_garbage,
    show_dashboard_link,
    stop_event,
)
from .restart import inherited_listener, run_again

if TYPE_CHECKING:
    from ..router.app.reload import Reloader

log = logging.getLogger(__name__)


def serve(
    context: Context,
    pod: options.Pods = None,
    config: options.ConfigFile = None,
    host: options.Host = None,
    port: options.Port = None,
    workers: Annotated[
        str | None,
        Option(metavar="N|auto", help="Processes that carry requests.", show_default="1"),
    ] = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the index, posted pods and cordons here.")
    ] = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Log events, prompts and results, for replay.")
    ] = None,
    log_format: Annotated[
        str | None, Option(metavar="text|json", help="Of stderr.", show_default="text")
    ] = None,
    log_requests: Annotated[
        bool, Option("--log-requests", help="Log a line for each request.")
    ] = False,
    peer: Annotated[
        list[str] | None, Option(metavar="URL", help="Start from this running gateway's index.")
    ] = None,
    valkey: Annotated[
        str | None, Option(metavar="URL", help="Share load with other gateways through it.")
    ] = None,
    k8s_selector: Annotated[
        str | None, Option(metavar="LABELS", help="Find pods in Kubernetes, as by app=vllm.")
    ] = None,
    k8s_namespace: Annotated[
        str | None, Option(metavar="NAME", help="Where.", show_default="kvfold's own")
    ] = None,
    events_listen: Annotated[
        list[str] | None, Option(metavar="ADDRESS", help="Take events from pods that connect.")
    ] = None,
    picker_port: Annotated[
        int | None, Option(metavar="PORT", help="Pick pods for Envoy here, over gRPC.")
    ] = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="Serve HTTPS with this certificate, in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, Option(metavar="FILE", help="Its key, unless that is in the same file.")
    ] = None,
) -> None:
    """Route requests to vLLM pods by what they have cached, and answer scores over REST."""
    import uvloop

    # Each other flag has its setting's name. A switch that is off, or an empty list, was not given.
    given = {k: v for k, v in context.params.items() if v is not False and v != ()}
    flags = {name: value for name, value in given.items() if name not in ("pod", "config")}

    def load() -> Settings:
        settings = load_settings(config, pods=pod or None, **flags)
        check_files(settings)
        return settings

    allow_many_files()
    restart = uvloop.run(_serve(load))
    if restart:
        restart()


async def _serve(load: Callable[[], Settings]) -> Callable[[], None] | None:
    """Return what restarts the process, if that was asked for."""
    loop, hangup, restart_asked = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    loop.add_signal_handler(RESTART_SIGNAL, restart_asked.set)
    settings = load()
    logs.set_format(settings.log_format)

    from ..router.app.app import create_app
    from ..router.app.server import serving
    from ..router.net.listener import listen
    from ..router.workers.cpus import auto_workers
    from .worker import start_worker

    count = auto_workers() if settings.workers == "auto" else settings.workers
    app, stop = create_app(settings, has_workers=count > 1), stop_event()
    listener = inherited_listener(settings) or listen(settings)
    kept: socket.socket | None = None
    collect_less_garbage()
    async with AsyncExitStack() as stack:
        workers = (count, start_worker) if count > 1 else None
        try:
            url = await stack.enter_async_context(serving(settings, app, listener, workers))
        except ConfigError:
            if stop.is_set():  # the signal may also have ended a worker as it started
                return None
            raise
        log.info("listening on %s", url)
        show_dashboard_link(url, settings, app.state.guard.admin_key)
        if not (settings.pods or settings.k8s_selector or settings.events_listen):
            log.warning("there are no pods yet; give --pod URL, or POST one to /kv/v1/pods")
        app.state.reloader.steps.append(lambda new: partial(logs.set_format, new.log_format))
        reloading = asyncio.create_task(_reload_on(hangup, load, app.state.reloader))
        restarting = asyncio.create_task(_settings_for_restart(restart_asked, load))
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([restarting, stopping], return_when=asyncio.FIRST_COMPLETED)
        reloading.cancel()
        if not stop.is_set():
            log.info("restarting; new connections wait until the open requests have finished")
            new = restarting.result()
            kept = (
                listener.dup() if (new.host, new.port) == (settings.host, settings.port) else None
            )
    return None if stop.is_set() else partial(run_again, kept)


async def _settings_for_restart(asked: asyncio.Event, load: Callable[[], Settings]) -> Settings:
    """Return once a restart is asked for, with settings that the next process would accept."""
    from ..router.net import tls

    while True:
        await asked.wait()
        asked.clear()
        try:
            settings = await asyncio.to_thread(load)
            for check in (tls.for_clients, tls.for_pods, tls.for_picker):
                await asyncio.to_thread(check, settings)
        except ConfigError as error:
            log.error("there is no restart: %s", error)
        else:
            return settings


async def _reload_on(
    hangup: asyncio.Event, load: Callable[[], Settings], reloader: "Reloader"
) -> None:
    while await hangup.wait():
        hangup.clear()
        await reloader.reload_from(load)
