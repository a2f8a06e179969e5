"""`kvfold serve`."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..config import ConfigError, Settings, load_settings

if TYPE_CHECKING:
    from ..router.gateway import Gateway

log = logging.getLogger(__name__)

YOUNG_OBJECTS = 20_000  # before a collection; at the default, those of open requests set off many
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    pod: Annotated[
        list[str] | None, Option(metavar="URL", help="A vLLM pod. Repeat it for each.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings, in YAML.")] = None,
    host: Annotated[str | None, Option(help="Listen here.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="Listen here.", show_default="8080")] = None,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME_OR_FOLDER", help="Use this one.", show_default="the pod's model's"),
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="The template that the pods were given, if any.")
    ] = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep snapshots of the index here, and resume.")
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

    def load() -> Settings:
        settings = load_settings(
            config,
            pods=pod or None,
            host=host,
            port=port,
            tokenizer=tokenizer,
            chat_template=chat_template,
            state_dir=state_dir,
            tls_cert=tls_cert,
            tls_key=tls_key,
        )
        _check_files(settings)
        return settings

    with contextlib.suppress(ValueError, OSError):  # a pod takes about six descriptors
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    uvloop.run(_serve(load))


def _check_files(settings: Settings) -> None:
    """What is on this disk can be refused now. A Hugging Face name loads in the background."""
    from ..router.tokenizer import TokenizerError, load_template

    for model in settings.model_configs():
        try:
            if model.chat_template:
                load_template(model.chat_template)
        except TokenizerError as error:
            raise ConfigError(str(error)) from None
        if not model.tokenizer:
            continue
        path = Path(model.tokenizer).expanduser()
        is_local = path.exists() or model.tokenizer.startswith(("/", ".", "~"))
        if is_local and not (path.is_file() or (path / "tokenizer.json").is_file()):
            raise ConfigError(f"tokenizer: there is no tokenizer.json in {model.tokenizer}")


async def _serve(load: Callable[[], Settings]) -> None:
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    settings = load()

    from ..router.app import create_app
    from ..router.server import serving

    app, stop = create_app(settings), _stop_event()
    gc.freeze()  # or a full collection would stall requests to walk every imported module
    gc.set_threshold(YOUNG_OBJECTS)
    async with serving(settings, app) as url:
        log.info("listening on %s", url)
        if not settings.pods:
            log.warning("there are no pods yet; give --pod URL, or POST one to /kv/v1/pods")
        reloading = asyncio.create_task(_reload_on(hangup, load, app.state.gateway))
        await stop.wait()
        reloading.cancel()


async def _reload_on(
    hangup: asyncio.Event, load: Callable[[], Settings], gateway: "Gateway"
) -> None:
    while await hangup.wait():
        hangup.clear()
        try:
            await gateway.reload(await asyncio.to_thread(load))
        except ConfigError as error:
            log.error("nothing was reloaded: %s", error)
        except Exception:  # the next signal must still be heard
            log.exception("the settings could not be reloaded")
        else:
            log.info("reloaded the settings; there are %d pods", len(gateway.fleet.pods))


def _stop_event() -> asyncio.Event:
    """An event that the first SIGINT or SIGTERM sets. A second one ends the process."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        stop.set()
        for number in STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal)
    return stop
