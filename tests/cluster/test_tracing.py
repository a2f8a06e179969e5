"""Spans at a real collector, which has an OTLP implementation of its own."""

import socket

import pytest

from tests.cluster.parts import Server
from tests.ports import free_ports
from tests.proxying import events
from tests.router.tenants.teams import A, ask, teams
from tests.tracing import (
    PARENT_ID,
    PROTOCOLS,
    TRACEPARENT,
    Receiver,
    attributes,
    sending_to,
    traced_gateway,
)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_collector_takes_the_spans_and_passes_them_on(stack, enter, tmp_path, a, protocol):
    backend, ports = enter(Receiver().serving()), dict(zip(PROTOCOLS, free_ports(2), strict=True))
    flags = (
        f"start --otlp-http-endpoint 127.0.0.1:{ports['http/protobuf']} "
        f"--otlp-grpc-endpoint 127.0.0.1:{ports['grpc']} --otel-resource-attributes via=rotel "
        f"--exporter otlp --otlp-exporter-endpoint {backend.endpoints['grpc']}"
    )

    def is_up():
        socket.create_connection(("127.0.0.1", ports[protocol])).close()
        return True

    stack.enter_context(Server("rotel-agent", flags.split(), tmp_path, is_up))
    variables = sending_to(f"http://127.0.0.1:{ports[protocol]}", protocol)
    gateway, _ = stack.enter_context(traced_gateway(tmp_path, variables, a, tenants=teams()))
    a.reply = events(b"data: {}\n\n")
    ask(gateway, A | TRACEPARENT, stream=True).raise_for_status()

    request = backend.request()
    assert request.parent_span_id.hex() == PARENT_ID
    assert {"kvfold.tenant": "a", "kvfold.reason": "no_hit"}.items() <= attributes(request).items()
    names = {span.name for span in backend.spans()}
    assert names == {request.name, "render", "queue", "attempt", "first token"}
    assert attributes(backend.exports[0].resource_spans[0].resource)["via"] == "rotel"
