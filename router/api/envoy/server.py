"""The endpoint picker's gRPC server, with its health check."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from ....config import ConfigError, Settings
from ....config.addresses import join
from ...net import tls
from . import extproc_pb2 as pb
from .picker import Picker

log = logging.getLogger(__name__)

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
SERVING, NOT_SERVING = 1, 2
NOTICE_S = 2.5  # before a stop, so that a proxy's health check each second sees it coming
FRAMING_BYTES = 1 << 20  # of a message, besides a body


class PickerServer:
    def __init__(
        self, settings: Settings, picker: Picker, not_started: Callable[[], object]
    ) -> None:
        """Raises `ConfigError` for a certificate or key that cannot be used."""
        self._settings, self._picker, self._not_started = settings, picker, not_started
        self._certificates = _certificates_in(settings)
        self._is_watched = self._is_stopping = False

    def prepare(self, settings: Settings) -> Callable[[], None]:
        """Check reloaded settings, and return the function that takes them over."""
        certificates = _certificates_in(settings)

        def commit() -> None:
            self._settings, self._certificates = settings, certificates

        return commit

    @asynccontextmanager
    async def running(self) -> AsyncIterator[int]:
        """Serve, and yield the port. Open streams then get `drain_s`, as Envoy would cut them."""
        server = self._server()
        port = self._listen(server)
        await server.start()
        security = "with TLS" if self._certificates else "without TLS"
        log.info("the endpoint picker is on %s, %s", join(self._settings.host, port), security)
        try:
            yield port
        finally:
            self._is_stopping, drain_s = True, self._settings.drain_s
            await asyncio.sleep(min(NOTICE_S, drain_s) if self._is_watched else 0)
            await server.stop(drain_s)

    def _server(self) -> Any:
        max_bytes = min(self._settings.max_body_bytes + FRAMING_BYTES, 2**31 - 1)
        options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": max_bytes}
        server = grpc.aio.server(options=list(options.items()))
        processing = grpc.stream_stream_rpc_method_handler(
            self._picker.process,
            pb.ProcessingRequest.FromString,
            pb.ProcessingResponse.SerializeToString,
        )
        checking = grpc.unary_unary_rpc_method_handler(
            self._check, pb.HealthCheckRequest.FromString, pb.Status.SerializeToString
        )
        services = {SERVICE: {"Process": processing}, "grpc.health.v1.Health": {"Check": checking}}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*service) for service in services.items()]
        )
        return server

    def _listen(self, server: Any) -> int:
        address = join(self._settings.host, self._settings.picker_port)
        try:
            if self._certificates is None:
                return int(server.add_insecure_port(address))
            credentials = grpc.dynamic_ssl_server_credentials(
                self._certificates,
                lambda: self._certificates,  # asked for each new connection
                require_client_authentication=self._settings.picker_ca is not None,
            )
            return int(server.add_secure_port(address, credentials))
        except RuntimeError:
            raise ConfigError(f"picker_port: cannot listen on {address}") from None

    async def _check(self, request: Any, context: Any) -> Any:
        self._is_watched = True
        if request.service not in (b"", b"liveness", b"readiness", SERVICE.encode()):
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        is_serving = request.service == b"liveness" or not (
            self._is_stopping or self._not_started()
        )
        return pb.Status(code=SERVING if is_serving else NOT_SERVING)


def _certificates_in(settings: Settings) -> Any:
    if (pems := tls.for_picker(settings)) is None:
        return None
    pairs = [(pems.key, pems.certificate)]
    return grpc.ssl_server_certificate_configuration(pairs, pems.authorities)
