"""Clients that leave or dawdle, and pods that refuse, stall, freeze or die."""

import asyncio
import json

import httpx
import pytest
from aiohttp import web

from kvfold.router.engines import client
from kvfold.router.fleet import prober
from tests.proxying import (
    COMPLETION,
    answer,
    complete,
    count_calls,
    hang_up,
    in_flight,
    never_answer,
    pause_streams,
    refusal,
    routed,
    send_and_stay,
    start_stream,
)
from tests.scripted import usage
from tests.servers import wait_until


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(prober, "PROBE_INTERVAL_S", 0.02)
    monkeypatch.setattr(client, "TIMEOUT_S", 0.5)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("size", [0, 70_000, 500_000])
def test_a_client_that_leaves_cancels_the_pods_work(start_gateway, stack, a, streaming, size):
    a.reply = never_answer
    if streaming:
        pause_streams(a)
    gateway = start_gateway(a.config)
    with send_and_stay(stack, gateway, {"user": "x" * size}) as client:
        wait_until(lambda: a.running == in_flight(gateway) == 1)
        assert not streaming or client.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: a.running == in_flight(gateway) == 0)


@pytest.mark.parametrize("status", [400, 404, 413, 422])
def test_a_pods_4xx_is_passed_on_and_not_held_against_it(gateway, a, b, status):
    a.cache(gateway, 4)
    a.reply = b.reply = answer(status, b'{"error":  "too long"}')
    for _ in range(20):
        reply = complete(gateway)
        assert (reply.status_code, reply.content) == (status, b'{"error":  "too long"}')
    assert (len(a.requests), len(b.requests)) == (20, 20 if status == 404 else 0)
    assert (gateway.pod("a")["healthy"], gateway.pod("a")["problem"]) == (True, None)


def test_a_request_that_fails_everywhere_stops_no_other(gateway, a, b):
    a.reply = b.reply = answer(500)
    assert {complete(gateway).status_code for _ in range(12)} == {500}
    a.reply = b.reply = a.say_ok
    assert complete(gateway).status_code == 200


def test_a_stream_cut_at_every_offset_arrives_as_it_is_sent(start_gateway, a):
    last = json.dumps({"choices": [], "usage": usage(65, 0)})
    stream = f'data: {{"text": "é"}}\n\ndata: {last}\n\ndata: [DONE]\n\n'.encode()
    arrived = asyncio.Queue()

    async def cut(request):
        reply, at = web.StreamResponse(), (await request.json())["at"]
        await reply.prepare(request)
        await reply.write(stream[:at])
        await arrived.get()
        await reply.write(stream[at:])
        return reply

    a.reply = cut
    gateway = start_gateway(a.config)
    for at in range(1, len(stream)):
        with gateway.stream("POST", "/v1/completions", json=COMPLETION | {"at": at}) as reply:
            chunks = reply.iter_raw()
            assert next(chunks) == stream[:at]
            a.call_soon(arrived.put_nowait, None)
            assert b"".join(chunks) == stream[at:]
    assert gateway.checks("a", len(stream) - 1)["agreed"] == len(stream) - 1


def test_a_slow_client_holds_back_the_pod(start_gateway, stack, a):
    written = []

    async def flood(request):
        reply = await start_stream(request)
        for _ in range(256):
            await reply.write(b"x" * 2**20)
            written.append(1)
        return reply

    a.reply = flood
    probed = count_calls(a, "/health")
    gateway = start_gateway(a.config)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply:
        probed(3)
        assert len(written) < 64  # the sockets' own buffers take some
        assert sum(map(len, reply.iter_raw())) == 256 * 2**20 + len(b"data: 1\n\n")


def test_no_deadline_ends_a_stream_that_has_begun(start_gateway, a):
    finish_stream, probed = pause_streams(a), count_calls(a, "/health")
    gateway = start_gateway(a.config, reply_timeout_s=1)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply:
        probed(4)  # a second apart
        finish_stream()
        assert reply.read() == b"data: 1\n\ndata: [DONE]\n\n"


@pytest.mark.parametrize(
    "last_words",
    [
        b"transfer-encoding: chunked\r\n\r\n2\r\nab\r\n",
        b"transfer-encoding: chunked\r\n\r\n",
        b"content-length: 10\r\n\r\nab",
    ],
)
def test_a_broken_reply_looks_broken_and_is_not_sent_again(gateway, a, b, last_words):
    async def die(request):
        request.transport.write(b"HTTP/1.1 200 OK\r\n" + last_words)
        return await hang_up(request)

    a.reply = b.reply = die
    with pytest.raises(httpx.RemoteProtocolError):
        complete(gateway)
    assert (len(a.requests + b.requests), in_flight(gateway)) == (1, 0)


def test_a_malformed_chunk_breaks_the_stream(start_gateway, a):
    pause_streams(a)
    gateway = start_gateway(a.config)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply:
        a.call_soon(a.requests[0][0].transport.write, b"zz\r\n")
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.1 200 OK\r\ncontent-ty",
        b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n",
        b"HTTP/1.1 600 Odd\r\ncontent-length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nx: \x01\r\ncontent-length: 0\r\n\r\n",
        b"SSH-2.0\r\n\r\n",
    ],
)
def test_a_reply_with_a_bad_head_is_a_502_and_is_not_sent_again(gateway, a, b, head):
    async def babble(request):
        request.transport.write(head)
        return await hang_up(request)

    a.reply = b.reply = babble
    assert (refusal(complete(gateway)), len(a.requests + b.requests)) == (502, 1)


def test_a_stream_that_its_client_leaves_still_shows_that_the_pod_works(start_gateway, a):
    gateway = start_gateway(a.config)
    for _ in range(5):
        a.reply = answer(500)
        complete(gateway)
        assert "500" in gateway.pod("a")["problem"]
        pause_streams(a)
        with gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply:
            next(reply.iter_raw())
        wait_until(lambda: in_flight(gateway) == 0)
        assert gateway.pod("a")["problem"] is None


@pytest.mark.usefixtures("quick_probes")
def test_a_stream_breaks_if_its_pod_freezes_after_its_removal(start_gateway, a):
    pause_streams(a)
    gateway = start_gateway(a.config)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as stream:
        gateway.delete("/kv/v1/pods/a")
        a.pages["/health"] = never_answer
        with pytest.raises(httpx.RemoteProtocolError):
            stream.read()


def test_an_error_to_a_streaming_request_keeps_its_type_and_length(gateway, a, b):
    a.reply = b.reply = answer(400, '{"error": "é"}'.encode())
    for reply in (complete(gateway, stream=True), complete(gateway, stream=True, model="nope")):
        assert reply.headers["content-type"] == "application/json"
        assert int(reply.headers["content-length"]) == len(reply.content)
        assert "error" in reply.json()


def test_a_large_image_passes_unless_it_is_over_the_cap(start_gateway, a):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10 * 2**20}}
    raw = json.dumps({"messages": [{"role": "user", "content": [image]}]}).encode()
    assert start_gateway(a.config).post("/v1/chat/completions", content=raw).status_code == 200
    assert a.requests[-1][1] == raw
    reply = start_gateway(a.config, max_body_bytes=2**23).post("/v1/chat/completions", content=raw)
    assert refusal(reply) == 413
    assert "max_body_bytes" in reply.text


def test_a_request_that_gets_no_answer_times_out_alone(start_gateway, stack, a, b):
    a.reply = never_answer
    gateway = start_gateway(a.config, b.config, reply_timeout_s=2)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 4)
    client = send_and_stay(stack, gateway, COMPLETION)
    wait_until(lambda: a.running)
    assert routed(complete(gateway, prompt=[1, 2, 3])) == ("b", 0)
    assert client.recv(12) == b"HTTP/1.1 504"
    wait_until(lambda: a.running == in_flight(gateway) == 0)


@pytest.mark.usefixtures("quick_probes")
def test_requests_on_a_frozen_pod_move_on_and_its_streams_break(gateway, a, b):
    a.cache(gateway, 4)
    pause_streams(a)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as stream:
        a.reply = a.pages["/health"] = never_answer
        assert (routed(complete(gateway)), len(a.requests)) == (("b", 0), 2)
        with pytest.raises(httpx.RemoteProtocolError):
            stream.read()
    assert (gateway.pod("a")["healthy"], in_flight(gateway)) == (False, 0)
    a.reply, a.pages["/health"] = a.say_ok, {}
    wait_until(lambda: routed(complete(gateway)) == ("a", 64))


@pytest.mark.usefixtures("quick_probes")
def test_a_pod_that_fails_its_probes_may_still_finish_its_streams(start_gateway, a):
    finish_stream = pause_streams(a)
    gateway = start_gateway(a.config)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as stream:
        a.pages["/health"] = hang_up
        count_calls(a, "/health")(20)
        assert refusal(complete(gateway)) == 503
        finish_stream()
        assert stream.read().endswith(b"[DONE]\n\n")


def test_idle_connections_that_close_as_they_are_reused_fail_no_request(start_gateway, stack, a):
    used = set()

    async def only_on_a_new_connection(request):
        if request.transport in used:
            return await hang_up(request)
        return await a.say_ok(request)

    finish_stream = pause_streams(a)
    gateway = start_gateway(a.config)
    for _ in range(20):  # to fill the pool
        send_and_stay(stack, gateway, COMPLETION)
    wait_until(lambda: a.running == 20)
    used.update(request.transport for request, _ in a.requests)
    finish_stream()
    wait_until(lambda: in_flight(gateway) == 0)
    a.reply = only_on_a_new_connection
    assert {complete(gateway).status_code for _ in range(10)} == {200}
    assert len(a.requests) > 30


def test_a_pod_that_sends_nothing_back_is_passed_over(gateway, a, b):
    a.cache(gateway, 4)
    a.reply = hang_up
    assert routed(complete(gateway)) == ("b", 0)
    b.reply = hang_up
    assert (refusal(complete(gateway)), in_flight(gateway)) == (502, 0)
    assert len(a.requests + b.requests) == 2 + 2
