"""Sets up the export of spans, as the standard OTEL_* variables ask."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..telemetry.tracing import Tracer

log = logging.getLogger(__name__)

LAST_EXPORT_S = 3.0  # for which a stop waits
REPEAT_S = 60.0


@asynccontextmanager
async def tracing() -> AsyncIterator["Tracer | None"]:
    """Yield a tracer, or None. Platforms set these variables for all, so none stops the start."""
    if not _is_asked_for():
        yield None
        return
    with _without_repeats(logging.getLogger("opentelemetry")):
        tracer = None
        try:
            from ..telemetry.tracing import Tracer

            tracer = Tracer(provider := _provider())
        except ImportError as error:
            log.warning("no spans are sent; tracing needs the extra kvfold[tracing]: %s", error)
        except Exception as error:  # the SDK has no one kind for a bad value
            log.warning("no spans are sent; see the OTEL_* variables: %s", error)
        try:
            yield tracer
        finally:
            if tracer:
                await _shut_down(provider)


async def _shut_down(provider: Any) -> None:
    """The SDK would wait half a minute or more for a collector that does not answer."""
    last_export = threading.Thread(target=provider.shutdown, name="kvfold-spans", daemon=True)
    last_export.start()
    await asyncio.to_thread(last_export.join, LAST_EXPORT_S)
    if last_export.is_alive():
        log.warning("the collector has not taken the last spans in %g s", LAST_EXPORT_S)


class _Occasional(logging.Handler):
    """Passes each of the SDK's complaints on once a minute. It may have one for every span."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until: dict[tuple[str, int], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        place, now = (record.pathname, record.lineno), time.monotonic()
        if now >= self._quiet_until.get(place, now):
            self._quiet_until[place] = now + REPEAT_S
            logging.getLogger().handle(record)


@contextmanager
def _without_repeats(logger: logging.Logger) -> Iterator[None]:
    logger.addHandler(handler := _Occasional())
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = True
        logger.removeHandler(handler)


def _is_asked_for() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or "none" in exporters:
        return False
    if exporters and "otlp" not in exporters:
        log.warning("no spans are sent; OTEL_TRACES_EXPORTER must be otlp")
    return "otlp" in exporters if exporters else bool(_otlp("ENDPOINT"))


def _otlp(name: str) -> str:
    names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, map(os.environ.get, names)), "").strip()


def _provider() -> Any:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    protocol = "grpc" if _otlp("PROTOCOL").lower() == "grpc" else "http"
    exporters = import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "kvfold", "service.version": version("kvfold")})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    log.info("sending spans by OTLP over %s", protocol)
    return provider
