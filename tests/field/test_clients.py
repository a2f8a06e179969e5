"""Clients that stall or come in crowds, and ordinary ones with habits of their own."""

import asyncio
import contextlib
import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from tests.proxying import (
    COMPLETION,
    answer,
    complete,
    events,
    in_flight,
    need_key,
    never_answer,
    refusal,
    routed,
    send_and_stay,
    start_stream,
)
from tests.servers import wait_until
from tests.wire import prompt, stored, tokens

MIB = 2**20
HEAD = b"POST %b HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n"
SMALL = {"max_body_bytes": 4 * MIB, "max_buffered_bytes": 8 * MIB}


@pytest.fixture
def connect(stack):
    def connect(gateway, data=b""):
        address = "127.0.0.1", gateway.base_url.port
        client = stack.enter_context(socket.create_connection(address, 20))
        client.sendall(data)
        return client

    return connect


def rest_of(client):
    """Until it is closed."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while chunk := client.recv(65536):
            data += chunk
    return data


def padded(size):
    return json.dumps(COMPLETION | {"user": "x" * size}).encode()


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (b"", b""),
        (b"POST /v1/comp", b""),
        (HEAD % (b"/v1/completions", 100) + b"{", b"HTTP/1.1 408"),
        (HEAD % (b"/kv/v1/score", MIB) + b" " * 200_000, b"HTTP/1.1 408"),
    ],
    ids=["nothing", "part of a head", "part of a body", "part of a large body"],
)
def test_a_client_that_stops_sending_is_dropped(start_gateway, connect, a, sent, said):
    gateway = start_gateway(a.config, client_timeout_s=1)
    assert rest_of(connect(gateway, sent))[:12] == said
    wait_until(lambda: gateway.metric("buffered_bytes") == 0)


@pytest.mark.parametrize(
    "sent",
    [b"POST /", HEAD % (b"/v1/completions", 10_000), HEAD % (b"/v1/completions", 2**40)],
    ids=["a head", "a body", "a body that was refused"],
)
def test_a_trickle_does_not_put_the_deadline_off(start_gateway, connect, a, sent):
    client = connect(start_gateway(a.config, client_timeout_s=1), sent)

    def trickle():
        for _ in range(300):
            client.sendall(b"x")
            time.sleep(0.05)

    with pytest.raises(ConnectionError):
        trickle()


def test_a_client_that_stops_reading_is_dropped_and_frees_its_pod(start_gateway, stack, a):
    async def flood(request):
        reply = await start_stream(request)
        for _ in range(1024):
            await reply.write(b"x" * MIB)

    a.reply = flood
    gateway = start_gateway(a.config, client_timeout_s=1)
    send_and_stay(stack, gateway, COMPLETION)
    wait_until(lambda: a.requests)
    wait_until(lambda: a.running == in_flight(gateway) == 0)
    assert gateway.pod("a")["problem"] is None


def test_no_deadline_hits_a_client_that_is_only_slow_or_waits(start_gateway, connect, a):
    a.reply = events(3, b"data: 1\n\n" * 40_000)
    body = padded(40_000)
    client = connect(
        start_gateway(a.config, client_timeout_s=2), HEAD % (b"/v1/completions", len(body))
    )
    for at in range(0, len(body), 1000):
        client.sendall(body[at : at + 1000])
        time.sleep(0.1)
    received = b""
    while not received.endswith(b"0\r\n\r\n"):
        chunk = client.recv(10_000)
        assert chunk
        received += chunk
        time.sleep(0.1)
    assert received.startswith(b"HTTP/1.1 200")


def test_stalled_uploads_keep_to_the_bound_and_give_way(start_gateway, connect, a):
    gateway = start_gateway(a.config, **SMALL)
    stalled = [connect(gateway, HEAD % (b"/v1/completions", 4 * MIB)) for _ in range(16)]
    for client in stalled:
        client.sendall(b" " * 100_000)
    wait_until(lambda: gateway.metric("buffered_bytes") == 8 * MIB)
    assert complete(gateway).status_code == 200
    assert gateway.post("/v1/completions", content=padded(3 * MIB)).status_code == 200
    assert gateway.metric("buffered_bytes") <= 8 * MIB
    assert select.select(stalled, [], [], 15)[0][0].recv(12) == b"HTTP/1.1 503"
    for client in stalled:
        client.close()
    wait_until(lambda: gateway.metric("buffered_bytes") == 0)


def test_stalled_uploads_cost_no_request_its_retry(start_gateway, connect, a, b):
    crowded = asyncio.Event()

    async def fail_once(request):
        if crowded.is_set():
            return await a.say_ok(request)
        await crowded.wait()
        return web.Response(status=500)

    a.reply = b.reply = fail_once
    gateway, body = start_gateway(a.config, b.config, **SMALL), padded(MIB)
    client = connect(gateway, HEAD % (b"/v1/completions", len(body)) + body)
    wait_until(lambda: a.running or b.running)
    upload = HEAD % (b"/v1/completions", 4 * MIB) + b" " * 100_000
    stalled = [connect(gateway, upload) for _ in range(2)]
    assert select.select(stalled, [], [], 15)[0][0].recv(12) == b"HTTP/1.1 503"
    a.call_soon(crowded.set)
    assert client.recv(12) == b"HTTP/1.1 200"


def test_large_uploads_lend_the_room_that_they_have_yet_to_fill(
    start_gateway, connect, a, monkeypatch
):
    monkeypatch.setattr("kvfold.router.net.buffers.STALLED_S", 3600)
    gateway, body = start_gateway(a.config, **SMALL), padded(4 * MIB - 1000)
    start = HEAD % (b"/v1/completions", len(body)) + body[:100_000]
    uploads = [connect(gateway, start) for _ in range(2)]
    wait_until(lambda: gateway.metric("buffered_bytes") == 2 * len(body))
    assert gateway.post("/v1/completions", content=padded(MIB)).status_code == 200
    for client in uploads:
        client.sendall(body[100_000:])
        assert client.recv(12) == b"HTTP/1.1 200"
    assert [sent == body for _, sent in a.requests] == [False, True, True]


def test_a_body_is_freed_once_its_reply_has_begun(start_gateway, stack, a):
    gateway, a.reply = start_gateway(a.config), events(b"data: 1\n\n", 3600)
    assert send_and_stay(stack, gateway, json.loads(padded(MIB))).recv(12) == b"HTTP/1.1 200"
    assert (gateway.metric("buffered_bytes"), in_flight(gateway)) == (0, 1)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_large_requests_wait_for_room_and_not_for_long_replies(start_gateway, a, is_chunked):
    everyone = asyncio.Barrier(8)

    async def all_together(request):
        await everyone.wait()
        return await a.say_ok(request)

    def post(_):
        content = iter([body[:MIB], body[MIB:]]) if is_chunked else body
        return gateway.post("/v1/completions", content=content).status_code

    gateway, body, a.reply = start_gateway(a.config, **SMALL), padded(3 * MIB), all_together
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(post, range(8))) == [200] * 8
    assert [sent == body for _, sent in a.requests] == [True] * 8
    wait_until(lambda: gateway.metric("buffered_bytes") == 0)


def test_a_body_that_never_finds_room_is_told_so(start_gateway, stack, a):
    a.reply = never_answer
    gateway = start_gateway(a.config, **SMALL, client_timeout_s=1, max_hold_s=600)
    send_and_stay(stack, gateway, {"prompt": prompt(25_000), "stream": True})
    wait_until(lambda: a.running)
    for _ in range(2):
        send_and_stay(stack, gateway, json.loads(padded(3 * MIB)))
    wait_until(lambda: gateway.metric("held_requests") == 2)
    reply = gateway.post("/v1/completions", content=padded(3 * MIB))
    assert (refusal(reply), "max_buffered_bytes" in reply.text) == (503, True)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("cut", [None, -20, 30])
def test_an_offer_of_http2_is_ignored(gateway, connect, a, b, is_chunked, cut):
    body = json.dumps(COMPLETION).encode()
    request = b"POST /v1/completions?x=1 HTTP/1.1\r\nhost: x\r\nUpgrade: h2c\r\n"
    request += b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\n"
    if is_chunked:
        request += b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    else:
        request += b"content-length: %d\r\n\r\n%b" % (len(body), body)
    client = connect(gateway, request[:cut])
    time.sleep(0.05)
    last = b"GET /health HTTP/1.1\r\nupgrade: h2c\r\nconnection: upgrade, close\r\n\r\n"
    client.sendall(request[cut or len(request) :] + request + last)
    assert rest_of(client).count(b"HTTP/1.1 200") == 3
    for sent, received in a.requests + b.requests:
        assert (received, sent.path_qs) == (body, "/v1/completions?x=1")
        assert {"upgrade", "http2-settings"}.isdisjoint(map(str.lower, sent.headers))


def test_connect_is_refused(gateway, connect):
    assert rest_of(connect(gateway, b"CONNECT x:1 HTTP/1.1\r\n\r\n")).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("origin", ["https://app.example", "https://other.example"])
def test_a_browser_may_do_what_the_pods_let_it(start_gateway, a, origin):
    allowed = origin if origin == "https://app.example" else None
    need_key(a, "key")
    models = a.pages["/v1/models"]

    async def preflight(request):
        if request.method != "OPTIONS":
            return await models(request)
        if request.headers["origin"] != "https://app.example":
            return web.Response(status=400)
        return web.Response(headers={"access-control-allow-origin": request.headers["origin"]})

    routes = ["/v1/chat/completions", "/v1/models", "/v1/responses/resp_1/cancel"]
    a.pages |= dict.fromkeys(routes, preflight)
    gateway = start_gateway(a.config, pod_api_key="key")
    gateway.headers.update({"origin": origin, "access-control-request-method": "POST"})
    replies = [gateway.options(route) for route in routes]
    assert {reply.status_code for reply in replies} == {200 if allowed else 400}
    replies += [
        complete(gateway),
        gateway.get("/v1/models", headers={"authorization": "Bearer key"}),
    ]
    assert {reply.headers.get("access-control-allow-origin") for reply in replies} == {allowed}
    assert not any("x-kvfold-pod" in reply.headers for reply in replies)
    for route in ("/kv/v1/pods", "/sleep", "/v1/responses/..%2F..%2Fsleep", "/v1/models/%2E%2E"):
        assert refusal(gateway.options(route)) in (404, 405)


def test_tokenizing_and_one_model_are_served(start_gateway, a):
    a.pages["/v1/models"] = {"data": [{"id": "org/m", "max_model_len": 64}]}
    a.pages["/tokenize"] = a.generate
    gateway = start_gateway(a.config)
    for route in ("/tokenize", "/detokenize"):
        assert gateway.post(route, json={"model": "org/m"}).json() == {"from": "a"}
    for name in ("org/m", "org%2Fm"):
        assert gateway.get(f"/v1/models/{name}").json()["max_model_len"] == 64
    assert refusal(gateway.get("/v1/models/nope")) == 404


@pytest.mark.parametrize(
    ("route", "ids_in"), [("/inference/v1/generate", "token_ids"), ("/generate", "input_ids")]
)
def test_the_engines_own_routes_go_by_prefix(gateway, b, route, ids_in):
    b.cache(gateway, 4)
    body = {ids_in: prompt(4), "sampling_params": {"max_tokens": 5}}
    assert {routed(gateway.post(route, json=body)) for _ in range(4)} == {("b", 64)}
    assert (b.requests[0][0].path, json.loads(b.requests[0][1])) == (route, body)
    for unlike in ({"cache_salt": "x"}, {"image_data": "x"}, {"features": {"mm_hashes": 1}}):
        assert routed(gateway.post(route, json=body | unlike))[1] == 0
    assert gateway.post(route, json={"sampling_params": 1}).status_code == 200


def test_sglangs_text_is_tokenized_like_a_completions(gateway, a, b):
    b.cache(gateway, 4)
    a.pages["/tokenize"] = b.pages["/tokenize"] = {"tokens": prompt(4)}
    assert routed(gateway.post("/generate", json={"text": "Once"})) == ("b", 64)


def test_a_rendered_requests_images_are_part_of_its_prefix(gateway, b):
    b.tell(gateway, stored([1], tokens(1), extra_keys=[[["cat", 2]]]))
    for name, hit in (("cat", 16), ("dog", 0)):
        placed = {"image": [{"offset": 2, "length": 4}]}
        features = {"mm_hashes": {"image": [name]}, "mm_placeholders": placed}
        body = {"token_ids": prompt(1), "features": features}
        assert routed(gateway.post("/inference/v1/generate", json=body))[1] == hit


def test_no_host_can_be_named_through_those_routes(start_gateway, a):
    extra = {"kv_transfer_params": {"remote_host": "x"}, "mine": 1}
    body = {"token_ids": [1], "encoder_urls": ["x"], "sampling_params": {"extra_args": extra}}
    start_gateway(a.config).post("/inference/v1/generate", json=body)
    kept = {"token_ids": [1], "sampling_params": {"extra_args": {"mine": 1}}}
    assert json.loads(a.requests[0][1]) == kept


def test_a_pod_that_lacks_such_a_route_hands_the_request_on(gateway, a):
    a.reply = answer(404)
    assert {routed(gateway.post("/generate", json={"input_ids": [n]}))[0] for n in range(4)} == {
        "b"
    }


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_errors_on_anthropics_routes_have_its_shape(start_gateway, a, route):
    gateway = start_gateway(a.config, max_body_bytes=100)
    replies = {
        "invalid_request_error": gateway.post(route, content=b"{"),
        "not_found_error": gateway.post(route, json={"model": "nope"}),
        "request_too_large": gateway.post(route, content=padded(100)),
    }
    a.stop()
    replies["overloaded_error"] = wait_until(
        lambda: (reply := gateway.post(route, json={})).status_code == 503 and reply
    )
    for kind, reply in replies.items():
        message = reply.json()["error"]["message"]
        assert reply.json() == {"type": "error", "error": {"type": kind, "message": message}}


def test_none_of_sglangs_overrides_passes(start_gateway, a):
    names = ["rid", "priority", "conversation-id", "disagg-prefill-dp-rank", "yet-to-come"]
    headers = {f"X-Override-{name}": "1" for name in names}
    start_gateway(a.config).post("/v1/completions", json=COMPLETION, headers=headers)
    assert not any(name.lower().startswith("x-override") for name in a.requests[0][0].headers)
