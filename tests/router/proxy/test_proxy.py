"""Forwarding, through a real gateway to scripted pods."""

import gzip
import json
import socket
from functools import partial

import pytest
from aiohttp import web

from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.fleet import prober
from kvfold.router.net.uvicorn_adapter.connection import MAX_HEAD_BYTES
from kvfold.router.rendering import renderer
from kvfold.router.rendering.prompt import render
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.proxying import COMPLETION, complete, in_flight, never_answer, pause_streams, routed
from tests.router.rendering.tiny_model import encode, write_model
from tests.servers import wait_until
from tests.wire import batch, prompt, stored

CHAT = {"model": "m", "messages": [{"role": "user", "content": "tell me of rivers, " * 200}]}


def test_a_request_goes_where_its_prefix_is(gateway, a, b):
    a.cache(gateway, 2)
    b.cache(gateway, 3)
    assert {routed(complete(gateway)) for _ in range(4)} == {("b", 48)}
    assert routed(complete(gateway, prompt=[prompt(1), prompt(3)])) == ("b", 64)
    assert routed(complete(gateway, cache_salt="mine"))[1] == 0


def test_a_chat_is_rendered_with_the_tokenizer_that_its_pod_names(start_gateway, a, b, tmp_path):
    folder = str(write_tokenizer(tmp_path))
    for pod in (a, b):
        pod.pages["/v1/models"] = {"data": [{"id": "m", "root": folder}]}
    gateway = start_gateway(a.config, b.config)
    (ids,) = render(CHAT, "chat", Tokenizer.load(folder))
    gateway.wait_for_seq("b", b.publisher.publish(batch(stored(range(5), ids[:80]))))
    wait_until(lambda: "unscored" not in gateway.post("/kv/v1/score", json=CHAT).json())
    assert routed(gateway.post("/v1/chat/completions", json=CHAT)) == ("b", 80)


def test_without_a_tokenizer_a_pod_is_asked(gateway, a, b):
    a.pages["/tokenize"] = b.pages["/tokenize"] = {"tokens": prompt(4)}
    b.cache(gateway, 4)
    assert routed(gateway.post("/v1/chat/completions", json=CHAT)) == ("b", 64)
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    assert routed(gateway.post("/v1/chat/completions", json=CHAT | {"messages": [image]}))[1] == 0


def test_a_pod_that_is_slow_to_tokenize_is_not_asked_again_at_once(start_gateway, a):
    asked = []

    async def stall(request):
        asked.append(request)
        await never_answer(request)

    a.pages["/tokenize"] = stall
    gateway = start_gateway(a.config)
    assert {routed(gateway.post("/v1/chat/completions", json=CHAT)) for _ in range(3)} == {("a", 0)}
    assert len(asked) == 1


@pytest.mark.parametrize(
    "body",
    [
        {"messages": 7},
        {"prompt": [-1]},
        {"cache_salt": 1},
        {},
        {"prompt": [[1]] * 257},
    ],
)
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_what_cannot_be_tokenized_is_served_by_load(gateway, route, body):
    replies = {routed(gateway.post(route, content=json.dumps(body))) for _ in range(2)}
    assert replies == {("a", 0), ("b", 0)}


@pytest.mark.parametrize("body", [CHAT, {"prompt": "\ud800"}])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_text_that_cannot_be_tokenized_keeps_to_one_pod(gateway, route, body):
    replies = {routed(gateway.post(route, content=json.dumps(body))) for _ in range(4)}
    assert replies in ({("a", 0)}, {("b", 0)})


def test_the_pod_gets_the_clients_query_and_headers(start_gateway, a):
    raw = '{ "z":{"b":1.0,"a":NaN},\n"model":"m" , "prompt":"caf\\u00e9 é"}'.encode()
    headers = {
        "authorization": "Bearer secret",
        "x-data-parallel-rank": "3",
        "connection": "x-hop",
        "x-hop": "1",
        "x-override-bootstrap-host": "elsewhere",
    }
    start_gateway(a.config).post("/v1/completions?q=%2F", content=raw, headers=headers)
    ((request, body),) = a.requests
    assert (body, request.raw_path) == (raw, "/v1/completions?q=%2F")
    assert request.headers["authorization"] == "Bearer secret"
    assert not [name for name in request.headers if name.lower().startswith("x-")]


def test_the_client_gets_the_pods_exact_reply_even_an_error(start_gateway, a):
    packed = gzip.compress(b'{"error": "too long"}')

    async def refuse(request):
        headers = {"content-encoding": "gzip", "x-request-id": "7", "set-cookie": "who=first"}
        return web.Response(status=400, body=packed, headers=headers)

    a.reply = refuse
    gateway = start_gateway(a.config | {"name": "pöd"})
    for _ in range(3):
        gateway.cookies.clear()
        with gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply:
            assert (reply.status_code, b"".join(reply.iter_raw())) == (400, packed)
        assert (reply.headers["x-request-id"], reply.headers["x-kvfold-pod"]) == ("7", "p%C3%B6d")
    assert [request.headers.get("cookie") for request, _ in a.requests] == [None] * 3


def test_a_stream_is_not_buffered_and_outlives_its_pods_removal(start_gateway, a):
    finish_stream = pause_streams(a)
    gateway = start_gateway(a.config)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply:
        chunks = reply.iter_raw()
        assert (next(chunks), in_flight(gateway)) == (b"data: 1\n\n", 1)
        assert gateway.delete("/kv/v1/pods/a").status_code == 204
        finish_stream()
        assert b"".join(chunks) == b"data: [DONE]\n\n"


def test_any_number_of_dead_pods_are_passed_over(start_gateway, start_pod, a):
    dead = [start_pod(name) for name in "wxyz"]
    a.name = "zz"  # the last to be tried
    gateway = start_gateway(*(pod.config for pod in [*dead, a]))
    for pod in dead:
        pod.stop()
    assert routed(complete(gateway)) == ("zz", 0)


def test_adapters_that_come_and_go_are_noticed(start_gateway, a, monkeypatch):
    monkeypatch.setattr(prober, "DESCRIBE_INTERVAL_S", 0)
    gateway = start_gateway(a.config)
    a.pages["/v1/models"]["data"].append({"id": "sql", "parent": "m"})
    wait_until(lambda: "sql" in gateway.get("/v1/models").text)
    a.pages["/v1/models"]["data"].pop()
    wait_until(lambda: complete(gateway, model="sql").status_code == 404)


def test_a_model_that_is_rolled_out_anew_gets_its_new_tokenizer(start_gateway, a, b, tmp_path):
    gateway = start_gateway()
    for pod, folder in ((a, write_model(tmp_path / "old")), (b, str(write_tokenizer(tmp_path)))):
        pod.pages["/v1/models"] = {"data": [{"id": "m", "root": folder}]}
        gateway.post("/kv/v1/pods", json=pod.config)
        expected = [encode(Tokenizer.load(folder), "river", add_special_tokens=True)]
        score = partial(gateway.post, "/kv/v1/score?explain=true", json={"prompt": "river"})
        assert wait_until(lambda score=score: score().json()["prompts"]) == expected
        gateway.delete(f"/kv/v1/pods/{pod.name}")


def test_a_fault_in_rendering_costs_only_the_hit(gateway, monkeypatch, caplog):
    monkeypatch.setattr(renderer, "render", lambda *_: {}["the prompt's text"])
    assert routed(complete(gateway)) == ("a", 0)
    assert "KeyError" in caplog.text
    assert "prompt's text" not in caplog.text


def test_a_dead_pod_fails_no_request_while_another_lives(gateway, a, b):
    a.cache(gateway, 4)
    a.stop()
    assert (routed(complete(gateway)), gateway.pod("a")["healthy"]) == (("b", 0), False)
    b.stop()
    assert (complete(gateway).status_code, gateway.get("/ready").status_code) == (503, 503)


def test_a_pod_whose_engine_has_died_is_left_out_until_it_recovers(gateway, a):
    a.cache(gateway, 4)
    a.pages["/health"] = 503
    wait_until(lambda: not gateway.pod("a")["healthy"])
    assert routed(complete(gateway)) == ("b", 0)
    assert [pod["pod"] for pod in gateway.score(prompt(4))["pods"]] == ["b", "a"]
    a.pages["/health"] = 200
    wait_until(lambda: gateway.pod("a")["healthy"])
    assert routed(complete(gateway)) == ("a", 64)


def test_models_and_adapters_go_to_the_pods_that_have_them(start_gateway, a, b):
    a.pages["/v1/models"] = {"data": [{"id": "m"}, {"id": "alias"}, {"id": "sql", "parent": "m"}]}
    b.pages["/v1/models"] = {"data": [{"id": "other"}]}
    gateway = start_gateway(a.config, b.config)
    a.cache(gateway, 2, lora_name="sql", extra_keys=[["sql"]] * 2)
    models = [card["id"] for card in gateway.get("/v1/models").json()["data"]]
    assert {model: routed(complete(gateway, model=model)) for model in models} == {
        "m": ("a", 0),
        "alias": ("a", 0),
        "sql": ("a", 32),
        "other": ("b", 0),
    }
    assert complete(gateway, model=None).status_code == 400


def test_a_pod_with_no_url_is_scored_but_gets_no_traffic(start_gateway, a, b):
    watched = {"name": "b", "model": "m", "events": b.publisher.events}
    gateway = start_gateway(a.config, watched)
    b.publisher.wait_for_subscriber()
    b.cache(gateway, 4)
    assert (gateway.score(prompt(4))["best"], routed(complete(gateway))) == ("b", ("a", 0))


@pytest.mark.parametrize(
    ("route", "content", "status"),
    [
        ("/v1/completions", b'{"model": "nope"}', 404),
        ("/v1/completions", b'{"model": []}', 400),
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff", 400),
        ("/v1/completions", b"[" * 90_000, 400),
        ("/v1/completions", b" " * 100_001, 413),
        ("/v1/completions", [b" " * 60_000] * 2, 413),
        ("/v1/load_lora_adapter", b"{}", 404),
        ("/health", b"{}", 405),
    ],
    ids=range(10),
)
def test_refusals_have_openais_shape_and_reach_no_pod(start_gateway, a, route, content, status):
    reply = start_gateway(a.config, max_body_bytes=100_000).post(route, content=content)
    assert (reply.status_code, a.requests) == (status, [])
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("opening", [b"[", b'{"a":'])
def test_a_large_body_that_is_nested_too_deeply_is_refused(start_gateway, a, opening):
    reply = start_gateway(a.config).post("/v1/responses", content=opening * 2**22)
    assert (reply.status_code, "nested" in reply.text, a.requests) == (400, True, [])


@pytest.mark.parametrize("item", [b"[]", b"{}", b'"a"'])
def test_a_body_of_millions_of_tiny_values_is_refused(start_gateway, a, item):
    body = b'{"x": [%b1]}' % ((item + b",") * 2**21)
    reply = start_gateway(a.config).post("/v1/embeddings", content=body)
    assert (reply.status_code, "over 500000" in reply.text) == (400, True)


def test_brackets_and_quotes_in_text_are_only_text(start_gateway, a):
    body = {"a": "\\", "input": '[{"\\' * 2**20}
    assert routed(start_gateway(a.config).post("/v1/embeddings", json=body)) == ("a", 0)


def test_a_head_has_a_limit_that_bodies_and_earlier_requests_do_not_count_towards(gateway):
    padding = {"x-padding": "x" * 50_000}
    assert [gateway.get("/health", headers=padding).status_code for _ in range(12)] == [200] * 12
    assert gateway.complete("word " * 200_000)[1] == 0
    with socket.create_connection(("127.0.0.1", gateway.base_url.port), 15) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nx: ".ljust(MAX_HEAD_BYTES + 1, b"x"))
        assert b"head is over" in client.makefile("rb").read()


def test_requests_that_cannot_use_the_cache_are_spread_though_their_prompts_are_equal(gateway):
    replies = {routed(complete(gateway, echo=True, logprobs=1)) for _ in range(2)}
    assert replies == {("a", 0), ("b", 0)}
