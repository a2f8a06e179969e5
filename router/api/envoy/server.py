"""The endpoint picker's gRPC server, with its health check."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from ....config import ConfigError, Settings
from ....config.addresses import join
from . import extproc_pb2 as pb
from .picker import Picker

log = logging.getLogger(__name__)

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
SERVING, NOT_SERVING = 1, 2
NOTICE_S = 2.5  # before a stop, so that a proxy's health check each second sees it coming
FRAMING_BYTES = 1 << 20  # of a message, besides a body


@asynccontextmanager
async def picking(
    settings: Settings, picker: Picker, not_started: Callable[[], object]
) -> AsyncIterator[int]:
    """Serve, and yield the port. Open streams then get `drain_s`, as Envoy cuts their responses."""
    is_watched = is_stopping = False

    async def check(request: Any, context: Any) -> Any:
        nonlocal is_watched
        is_watched = True
        if request.service not in (b"", b"liveness", b"readiness", SERVICE.encode()):
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        is_serving = request.service == b"liveness" or not (is_stopping or not_started())
        return pb.Status(code=SERVING if is_serving else NOT_SERVING)

    max_bytes = min(settings.max_body_bytes + FRAMING_BYTES, 2**31 - 1)
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": max_bytes}
    server = grpc.aio.server(options=list(options.items()))
    processing = grpc.stream_stream_rpc_method_handler(
        picker.process, pb.ProcessingRequest.FromString, pb.ProcessingResponse.SerializeToString
    )
    checking = grpc.unary_unary_rpc_method_handler(
        check, pb.HealthCheckRequest.FromString, pb.Status.SerializeToString
    )
    services = {SERVICE: {"Process": processing}, "grpc.health.v1.Health": {"Check": checking}}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    )
    address = join(settings.host, settings.picker_port)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"picker_port: cannot listen on {address}") from None
    await server.start()
    log.info("the endpoint picker is on %s", join(settings.host, port))
    try:
        yield port
    finally:
        is_stopping = True
        await asyncio.sleep(min(NOTICE_S, settings.drain_s) if is_watched else 0)
        await server.stop(settings.drain_s)
