"""A gateway that sends spans, and an OTLP receiver on loopback."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import (
    add_TraceServiceServicer_to_server,
)

from tests.ports import free_ports
from tests.servers import gateway_process, wait_until

PROTOCOLS = ["http/protobuf", "grpc"]
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}


class Receiver:
    def __init__(self):
        self.exports, self.headers, self.endpoints = [], [], {}

    def Export(self, request, context):
        self.headers.append(dict(context.invocation_metadata()))
        self.exports.append(request)
        return service.ExportTraceServiceResponse()

    async def _post(self, request):
        self.headers.append({name.lower(): value for name, value in request.headers.items()})
        self.exports.append(service.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response(content_type="application/x-protobuf")

    @contextlib.asynccontextmanager
    async def serving(self):
        ports = free_ports(2)
        self.endpoints = {
            name: f"http://127.0.0.1:{port}" for name, port in zip(PROTOCOLS, ports, strict=True)
        }
        app = web.Application()
        app.router.add_post("/v1/traces", self._post)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", ports[0]).start()
        with ThreadPoolExecutor(1) as threads:
            server = grpc.server(threads)
            add_TraceServiceServicer_to_server(self, server)
            server.add_insecure_port(f"127.0.0.1:{ports[1]}")
            server.start()
            try:
                yield self
            finally:
                server.stop(None)
                await runner.cleanup()

    def spans(self, name=None):
        """In the order in which they began."""
        resources = [each for export in self.exports for each in export.resource_spans]
        spans = [span for each in resources for scope in each.scope_spans for span in scope.spans]
        named = (span for span in spans if name in (None, span.name))
        return sorted(named, key=lambda span: span.start_time_unix_nano)

    def request(self, name="POST /v1/completions"):
        """A request's own span, which is its last to be sent."""
        return wait_until(lambda: self.spans(name))[0]


def attributes(of):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in of.attributes}


def sending_to(endpoint, protocol=PROTOCOLS[0]):
    return {"EXPORTER_OTLP_ENDPOINT": endpoint, "EXPORTER_OTLP_PROTOCOL": protocol}


@contextlib.contextmanager
def traced_gateway(folder, variables, *pods, **settings):
    """`kvfold serve` with only these OTEL_* variables. Its log is `folder / "log"`."""
    config = folder / "settings.yaml"
    config.write_text(json.dumps({"pods": [pod.config for pod in pods], **settings}))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            patch.delenv(name)
        for name, value in ({"BSP_SCHEDULE_DELAY": "20"} | variables).items():
            patch.setenv(f"OTEL_{name}", value)
        with gateway_process(folder / "log", "--config", config) as running:
            yield running
