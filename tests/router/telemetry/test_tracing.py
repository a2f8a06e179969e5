"""Spans, from `kvfold serve` as a process to an OTLP receiver."""

import asyncio
import json
import logging
import socket
import sys

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.app.tracing import tracing
from tests.ports import free_ports
from tests.proxying import COMPLETION, answer, complete, events, never_answer, send_and_stay
from tests.router.tenants.teams import A, ask, headers_at, sent, teams
from tests.servers import wait_until
from tests.tracing import (
    PARENT_ID,
    PROTOCOLS,
    TRACE_ID,
    TRACEPARENT,
    Receiver,
    attributes,
    sending_to,
    traced_gateway,
)
from tests.wire import prompt

USAGE = {
    "prompt_tokens": 49,
    "completion_tokens": 3,
    "prompt_tokens_details": {"cached_tokens": 48},
}
STREAM = events(b"data: {}\n\n", b"data: %b\n\n" % json.dumps({"usage": USAGE}).encode())
NEVER = {"BSP_SCHEDULE_DELAY": "3600000"}
AN_HOUR = {"EXPORTER_OTLP_TIMEOUT": "3600"}

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


@pytest.fixture
def receiver(enter):
    return enter(Receiver().serving())


@pytest.fixture
def serve(stack, tmp_path, receiver):
    def serve(*pods, protocol=PROTOCOLS[0], variables=(), **settings):
        variables = sending_to(receiver.endpoints[protocol], protocol) | dict(variables)
        return stack.enter_context(traced_gateway(tmp_path, variables, *pods, **settings))

    return serve


def stop(process):
    process.terminate()
    assert process.wait(60) == 0


def children(receiver, parent):
    return [span for span in receiver.spans() if span.parent_span_id == parent.span_id]


@each_protocol
def test_a_request_is_a_tree_of_spans_below_its_clients(serve, receiver, a, b, protocol):
    variables = {"EXPORTER_OTLP_HEADERS": "x-team=blue"}
    gateway, _ = serve(a, b, protocol=protocol, variables=variables, log_requests=True)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 3)
    a.reply = STREAM
    ask(gateway, TRACEPARENT | {"x-request-id": "mine"}, prompt=prompt(3), stream=True)

    request = receiver.request()
    assert (request.parent_span_id.hex(), request.kind) == (PARENT_ID, Span.SPAN_KIND_SERVER)
    assert {span.trace_id.hex() for span in receiver.spans()} == {TRACE_ID}
    _, _, attempt = steps = children(receiver, request)
    assert [span.name for span in steps] == ["render", "queue", "attempt"]
    (first_token,) = children(receiver, attempt)
    assert first_token.name == "first token"
    assert headers_at(a).getall("traceparent") == [f"00-{TRACE_ID}-{attempt.span_id.hex()}-01"]
    route = {
        "kvfold.pod": "a",
        "kvfold.dp_rank": 0,
        "kvfold.reason": "cached",
        "kvfold.predicted_tokens": 48,
        "kvfold.available_tokens": 48,
        "http.response.status_code": 200,
    }
    assert attributes(attempt) == route | {"kvfold.stage": "whole"}
    assert attributes(request) == route | {
        "http.request.method": "POST",
        "url.path": "/v1/completions",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m",
        "gen_ai.usage.input_tokens": 49,
        "gen_ai.usage.output_tokens": 3,
        "kvfold.request_id": "mine",
        "kvfold.cached_tokens": 48,
        "kvfold.delivered_tokens": 48,
    }
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "kvfold"
    assert receiver.headers[0]["x-team"] == "blue"


def test_each_attempt_of_a_retry_is_a_span_that_its_pod_is_told_of(serve, receiver, a, b):
    gateway, _ = serve(a, b)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 3)
    a.reply = answer(503)
    assert complete(gateway, prompt=prompt(3)).status_code == 200

    request = receiver.request()
    steps = children(receiver, request)
    assert [span.name for span in steps] == ["render", "queue", "attempt", "queue", "attempt"]
    failed, served = attempts = receiver.spans("attempt")
    for pod, attempt in zip((a, b), attempts, strict=True):
        assert attributes(attempt)["kvfold.pod"] == pod.name
        ids = headers_at(pod)["traceparent"].split("-")[1:3]
        assert ids == [request.trace_id.hex(), attempt.span_id.hex()]
    assert attributes(failed)["http.response.status_code"] == 503
    assert attributes(served)["kvfold.reason"] == "retry"
    assert [span for span in receiver.spans() if span.status.code] == [failed]
    assert not request.parent_span_id
    assert gateway.decisions(1)[0]["trace_id"] == request.trace_id.hex()


def test_failures_and_a_client_that_leaves_end_their_spans(serve, receiver, stack, a):
    gateway, _ = serve(a, tenants=teams())
    ask(gateway, {})
    a.reply = never_answer
    with send_and_stay(stack, gateway, COMPLETION, headers=b"authorization: Bearer key-a\r\n"):
        wait_until(lambda: a.running)
    gateway.decisions(2)
    a.reply = events(b"data: {}\n\n", 0.05, b'data: {"error": {"code": 500}}\n\n')
    ask(gateway, A, stream=True)

    wait_until(lambda: len(receiver.spans("POST /v1/completions")) == 3)
    requests = refused, left, failed = receiver.spans("POST /v1/completions")
    assert [attributes(each)["http.response.status_code"] for each in requests] == [401, 499, 200]
    assert [each.status.code for each in requests] == [0, 0, Status.STATUS_CODE_ERROR]
    assert not children(receiver, refused)
    assert [each.name for each in children(receiver, left)] == ["render", "queue", "attempt"]
    assert attributes(failed)["error.type"] == "failed_in_stream"
    assert [each.status.code for each in receiver.spans("attempt")] == [0, Status.STATUS_CODE_ERROR]


@each_protocol
def test_no_prompt_reply_or_key_is_sent(serve, receiver, tmp_path, a, protocol):
    write_tokenizer(folder := tmp_path / "tokenizer")
    keys = {"pod_api_key": "secret-of-pods"}
    tenants = {"search": {"keys": ["secret-key"]}}
    gateway, process = serve(a, protocol=protocol, tokenizer=str(folder), tenants=tenants, **keys)
    wait_until(lambda: "loaded the tokenizer" in (tmp_path / "log").read_text())
    chat = {"model": "m", "messages": [{"role": "user", "content": "a secret"}], "user": "secret"}
    headers = {"x-api-key": "secret-key", "cookie": "secret", "baggage": "user=secret"}
    for reply in (answer(200, b'{"text": "secret"}'), answer(400, b'{"error": "secret"}')):
        a.reply = reply
        ask(gateway, headers, "/v1/chat/completions?key=secret", chat)
    ask(gateway, headers, "/v1/chat/completions", chat, messages="secret")
    ask(gateway, {"x-api-key": "secret-but-wrong"}, "/v1/chat/completions", chat)
    stop(process)

    requests = receiver.spans("POST /v1/chat/completions")
    assert [attributes(each).get("kvfold.tenant") for each in requests] == ["search"] * 3 + [None]
    everything = b"".join(export.SerializeToString() for export in receiver.exports)
    everything += repr(receiver.headers).encode()
    assert b"secret" not in everything
    assert gateway.admin_key.encode() not in everything
    assert sent(a)["cache_salt"].encode() not in everything


def test_one_clients_odd_text_loses_no_spans(serve, receiver, a):
    gateway, process = serve(a, variables=NEVER)
    gateway.post("/v1/completions", content=b'{"model": "\\ud800", "prompt": [1]}')
    gateway.get(
        "/v1/responses/%ff%ed%a0%80", headers={b"traceparent": b"\xff", b"baggage": b"\xff"}
    )
    complete(gateway)
    stop(process)
    requests = [each for each in receiver.spans() if not each.parent_span_id]
    assert [each.name for each in requests] == ["POST /v1/completions", "GET", requests[0].name]
    assert attributes(requests[0])["gen_ai.request.model"] == "?"


@each_protocol
def test_a_stop_sends_the_spans_that_wait(serve, receiver, a, protocol):
    gateway, process = serve(a, protocol=protocol, variables=NEVER | {"SERVICE_NAME": "front"})
    complete(gateway)
    stop(process)
    assert len(receiver.spans()) == 4
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "front"


@pytest.mark.parametrize(
    "variables",
    [{"TRACES_SAMPLER": "always_off"}, {"SDK_DISABLED": "true"}, {"TRACES_EXPORTER": "none"}],
    ids=str,
)
def test_none_are_sent_if_the_variables_say_so(serve, receiver, a, variables):
    gateway, process = serve(a, variables=variables)
    assert ask(gateway, TRACEPARENT).status_code == 200
    stop(process)
    assert not receiver.exports
    assert TRACE_ID in headers_at(a)["traceparent"]


@each_protocol
@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_dead_collector_holds_up_neither_requests_nor_a_stop(
    serve, stack, tmp_path, a, protocol, listens
):
    """An export may take an hour here, so anything that waited for one would never end."""
    (port,) = free_ports(1)
    if listens:
        stack.enter_context(socket.create_server(("127.0.0.1", port)))
    small = {"BSP_MAX_QUEUE_SIZE": "8", "BSP_MAX_EXPORT_BATCH_SIZE": "4"}
    variables = sending_to(f"http://127.0.0.1:{port}", protocol) | AN_HOUR | small
    gateway, process = serve(a, variables=variables)
    assert {complete(gateway).status_code for _ in range(50)} == {200}
    stop(process)
    lines = (tmp_path / "log").read_text().splitlines()
    assert any("the last spans" in line for line in lines)
    assert len(lines) < 20


@pytest.mark.parametrize(
    "variables",
    [
        {"EXPORTER_OTLP_ENDPOINT": "http://[127.0.0.1"},
        {"EXPORTER_OTLP_ENDPOINT": "http://[127.0.0.1", "EXPORTER_OTLP_PROTOCOL": "grpc"},
        {"EXPORTER_OTLP_COMPRESSION": "zip", "EXPORTER_OTLP_PROTOCOL": "grpc"},
        {"EXPORTER_OTLP_TIMEOUT": "soon", "TRACES_SAMPLER": "some", "RESOURCE_ATTRIBUTES": "%"},
        {"BSP_MAX_QUEUE_SIZE": "-1"},
        {"SPAN_ATTRIBUTE_COUNT_LIMIT": "many"},
        {"TRACES_EXPORTER": "zipkin"},
        {"PROPAGATORS": "tracecontext,b3"},
    ],
    ids=lambda variables: "+".join(variables),
)
def test_a_bad_value_is_a_warning(serve, tmp_path, a, variables):
    gateway, process = serve(a, variables=variables)
    assert complete(gateway).status_code == 200
    stop(process)
    log = (tmp_path / "log").read_text()
    assert " WARNING " in log or " ERROR " in log


def test_without_the_extra_it_says_what_to_install(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)

    async def start():
        async with tracing() as tracer:
            return tracer

    with caplog.at_level(logging.WARNING):
        assert asyncio.run(start()) is None
    assert "kvfold[tracing]" in caplog.text
