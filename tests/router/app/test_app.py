"""The hot routes skip FastAPI's layers, and must not be told apart from the others."""

import json

import httpx
import pytest

from kvfold.config import Settings
from kvfold.router.app.app import create_app
from kvfold.router.app.server import serving
from kvfold.router.net.uvicorn_adapter import replies
from kvfold.router.net.uvicorn_adapter import server as uvicorn_server
from kvfold.router.routing import router
from tests.proxying import (
    COMPLETION,
    in_flight,
    never_answer,
    pause_streams,
    refusal,
    send_and_stay,
)
from tests.servers import Client, wait_until


def test_the_hot_routes_are_in_the_openapi_document(gateway):
    paths = gateway.get("/openapi.json").json()["paths"]
    assert {"/kv/v1/score", "/v1/chat/completions", "/v1/completions"} <= set(paths)


@pytest.mark.parametrize("route", ["/kv/v1/score", "/kv/v1/score?explain=false"])
def test_a_score_is_guarded_and_its_faults_have_the_usual_shape(gateway, route, monkeypatch):
    body, foreign = {"tokens": [1]}, {"origin": "http://other", "authorization": "none"}
    assert refusal(gateway.post(route, json=body, headers=foreign)) == 403
    monkeypatch.setattr(router, "scores_of", None)
    assert refusal(gateway.post(route, json=body)) == 500


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/completions?a=1"])
def test_a_fault_in_relaying_has_the_usual_shape_or_breaks_the_reply(
    start_gateway, a, route, monkeypatch
):
    pause_streams(a)
    monkeypatch.setattr(replies, "chunk_writer", None)
    gateway = start_gateway(a.config)
    with pytest.raises(httpx.RemoteProtocolError):
        gateway.post(route, json=COMPLETION)
    monkeypatch.setattr(router, "QueuedRequest", None)
    assert refusal(gateway.post(route, json=COMPLETION)) == 500


def test_a_middleware_that_was_added_sees_a_stream(enter, stack, a):
    settings = Settings(pods=[a.config], port=0)
    app = create_app(settings)

    @app.middleware("http")
    async def stamp(request, call_next):
        reply = await call_next(request)
        reply.headers["x-stamp"] = "yes"
        return reply

    finish_stream = pause_streams(a)
    gateway = stack.enter_context(Client(enter(serving(settings, app))))
    wait_until(lambda: gateway.get("/ready").is_success)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply:
        chunks = reply.iter_raw()
        assert (reply.headers["x-stamp"], next(chunks)) == ("yes", b"data: 1\n\n")
        finish_stream()
        assert b"".join(chunks) == b"data: [DONE]\n\n"


def test_a_middleware_that_was_added_may_change_a_body(enter, stack, a):
    def replacing(inner):
        async def receive():
            return {"type": "http.request", "body": b'{"tokens": [1, 2, 3]}'}

        return lambda scope, _, send: inner(scope, receive, send)

    settings = Settings(pods=[a.config], port=0)
    app = create_app(settings)
    app.add_middleware(replacing)
    gateway = stack.enter_context(Client(enter(serving(settings, app))))
    wait_until(lambda: gateway.get("/ready").is_success)
    assert gateway.post("/kv/v1/score", json={"tokens": [1]}).json()["prompt_tokens"] == 3


def test_under_another_server_a_client_that_leaves_is_still_noticed(
    start_gateway, stack, a, monkeypatch
):
    monkeypatch.setattr(uvicorn_server, "ClientConnection", "h11")
    a.reply = never_answer
    gateway = start_gateway(a.config)
    with send_and_stay(stack, gateway, COMPLETION):
        wait_until(lambda: a.running == 1)
    wait_until(lambda: a.running == in_flight(gateway) == 0)


@pytest.mark.parametrize("route", ["/kv/v1/score", "/v1/completions"])
def test_requests_sent_together_are_answered_in_turn_until_one_says_close(gateway, stack, route):
    client = send_and_stay(stack, gateway, COMPLETION, route)
    body = json.dumps(COMPLETION).encode()
    head = f"POST {route} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(body)}\r\n".encode()
    client.sendall((head + b"\r\n" + body) * 2 + head + b"connection: close\r\n\r\n" + body)
    replies = client.makefile("rb").read().split(b"HTTP/1.1 ")[2:]
    assert [(reply[:3], b"date: " in reply) for reply in replies] == [(b"200", True)] * 3
    assert all(json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in replies)
