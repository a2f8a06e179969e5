"""The exit statuses, checks, limits and signal handling that commands share."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from importlib.metadata import entry_points
from urllib.parse import quote

from ..config import ConfigError, Settings

log = logging.getLogger(__name__)

CHECK_FAILED, BAD_INPUT = 1, 2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
RESTART_SIGNAL = signal.SIGUSR2
YOUNG_OBJECTS = 20_000  # before a collection; at the default, those of open requests set off many


def allow_many_files() -> None:
    """Raise the limit on open files. A pod takes about six, and a tier's client two."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def collect_less_garbage() -> None:
    """Spare the collector all that exists so far, such as modules, and have it run less often.

    Call it before the imports, which it makes quicker, and after them, or a full collection would
    stall requests to walk every module.
    """
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


def drop_unknown_propagators() -> None:
    """FastAPI imports OpenTelemetry, whose import fails on one that is not installed, as b3."""
    if asked := os.environ.get("OTEL_PROPAGATORS"):
        known = {"none", *entry_points(group="opentelemetry_propagator").names}
        names = [name.strip() for name in asked.split(",")]
        if unknown := [name for name in names if name not in known]:
            log.warning("OTEL_PROPAGATORS names some that are not installed: %s", unknown)
            usable = [name for name in names if name in known]
            os.environ["OTEL_PROPAGATORS"] = ",".join(usable or ["tracecontext", "baggage"])


def check_files(settings: Settings) -> None:
    """Refuse a bad local tokenizer or template now. A Hugging Face name loads in the background."""
    from ..router.rendering.families import mistral_vocabulary
    from ..router.rendering.tokenizer import TokenizerError, load_template, local_file

    for model in settings.model_configs():
        try:
            if model.chat_template:
                load_template(model.chat_template)
        except TokenizerError as error:
            raise ConfigError(str(error)) from None
        if model.tokenizer and (file := local_file(model.tokenizer)) and not file.is_file():
            beside = [each.name for each in file.parent.glob("*")]
            if model.chat_template or not mistral_vocabulary(beside):
                raise ConfigError(f"tokenizer: there is no tokenizer.json in {model.tokenizer}")


def show_dashboard_link(url: str, settings: Settings, admin_key: str) -> None:
    """Print the link with a key that kvfold made, but only on a terminal, where no log keeps it."""
    terminal = next((each for each in (sys.stdout, sys.stderr) if each and each.isatty()), None)
    if terminal and settings.admin_key is None:
        print(f"The dashboard is at {url}/#key={quote(admin_key)}", file=terminal, flush=True)


def stop_event() -> asyncio.Event:
    """Return an event that the first SIGINT or SIGTERM sets. A second one ends the process."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        stop.set()
        for number in STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal)
    return stop
