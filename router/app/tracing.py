"""Sets up the export of spans, as the standard OTEL_* variables ask."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..telemetry.tracing import Tracer

log = logging.getLogger(__name__)


@asynccontextmanager
async def tracing() -> AsyncIterator["Tracer | None"]:
    """Yield a tracer, or None. Platforms set these variables for all, so none stops the start."""
    try:
        provider = _provider() if _is_asked_for() else None
    except ImportError as error:
        log.warning("no spans are sent; tracing needs the extra kvfold[tracing]: %s", error)
        provider = None
    if provider is None:
        yield None
        return
    from ..telemetry.tracing import Tracer

    try:
        yield Tracer(provider)
    finally:
        await asyncio.to_thread(provider.shutdown)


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
