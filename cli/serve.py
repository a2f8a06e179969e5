"""`kvfold serve`."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from ..config import Settings, load_settings
from . import logs, options
from .process import allow_many_files, check_files, show_dashboard_link, stop_event

if TYPE_CHECKING:
    from ..router.app.reload import Reloader

log = logging.getLogger(__name__)

YOUNG_OBJECTS = 20_000  # before a collection; at the default, those of open requests set off many


def serve(
    context: Context,
    pod: options.Pods = None,
    config: options.ConfigFile = None,
    host: options.Host = None,
    port: options.Port = None,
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
    uvloop.run(_serve(load))


async def _serve(load: Callable[[], Settings]) -> None:
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    settings = load()
    logs.set_format(settings.log_format)

    from ..router.app.app import create_app
    from ..router.app.server import serving

    app, stop = create_app(settings), stop_event()
    gc.freeze()  # or a full collection would stall requests to walk every imported module
    gc.set_threshold(YOUNG_OBJECTS)
    async with serving(settings, app) as url:
        log.info("listening on %s", url)
        show_dashboard_link(url, settings, app.state.guard.admin_key)
        if not (settings.pods or settings.k8s_selector or settings.events_listen):
            log.warning("there are no pods yet; give --pod URL, or POST one to /kv/v1/pods")
        app.state.reloader.steps.append(lambda new: partial(logs.set_format, new.log_format))
        reloading = asyncio.create_task(_reload_on(hangup, load, app.state.reloader))
        await stop.wait()
        reloading.cancel()


async def _reload_on(
    hangup: asyncio.Event, load: Callable[[], Settings], reloader: "Reloader"
) -> None:
    while await hangup.wait():
        hangup.clear()
        await reloader.reload_from(load)
