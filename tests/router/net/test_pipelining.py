"""A client may send requests before it has the replies to earlier ones."""

import asyncio
import contextlib
import json
import logging
import socket
import time

import pytest

from kvfold.router.net.uvicorn_adapter.connection import ClientConnection
from tests.proxying import COMPLETION, in_flight, never_answer, pause_streams
from tests.servers import wait_until

BODY = json.dumps(COMPLETION).encode()
HEAD = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(BODY)
REQUEST = HEAD + BODY
LAST = b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"


@pytest.fixture
def connect(stack):
    def connect(gateway):
        address = "127.0.0.1", gateway.base_url.port
        return stack.enter_context(socket.create_connection(address, 15))

    return connect


def read_until(client, end):
    seen = b""
    while end not in seen:
        more = client.recv(4096)
        assert more, seen
        seen += more
    return seen


def test_every_request_is_answered_in_its_turn(gateway, connect):
    client = connect(gateway)
    sizes = [0, 100_000, 0, 0, 300_000, 0, 0, 0] * 3
    for number, size in enumerate(sizes):
        body = json.dumps(COMPLETION | {"user": "x" * size}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nx-request-id: n%d\r\ncontent-length: %d\r\n\r\n"
        client.sendall(head % (number, len(body)) + body)
    client.sendall(LAST)
    *replies, _ = client.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:]
    assert [b"id: n%d\r\n" % n in each for n, each in enumerate(replies)] == [True] * len(sizes)


def test_no_more_is_read_while_many_requests_wait(start_gateway, a, connect, monkeypatch):
    read, data_received = [], ClientConnection.data_received

    def counted(connection, data):
        read.append(len(data))
        data_received(connection, data)

    async def answer_fifty(request):
        if len(a.requests) >= 50:
            await was_counted.wait()
        return await a.say_ok(request)

    a.reply, was_counted = answer_fifty, asyncio.Event()
    monkeypatch.setattr(ClientConnection, "data_received", counted)
    client = connect(start_gateway(a.config))
    client.setblocking(False)
    unsent = memoryview(REQUEST * 20_000)

    def send_more():
        nonlocal unsent
        with contextlib.suppress(BlockingIOError):
            unsent = unsent[client.send(unsent) :]
        return len(a.requests) >= 50

    wait_until(send_more)
    size = sum(read)
    a.call_soon(was_counted.set)
    assert size < 1 << 20


def test_a_client_that_leaves_ends_the_request_that_is_served(gateway, a, b, connect, caplog):
    a.reply = b.reply = never_answer
    with connect(gateway) as client:
        client.sendall(REQUEST * 2)
        wait_until(lambda: a.running + b.running == 1)
    wait_until(lambda: a.running + b.running == in_flight(gateway) == 0)
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []


def test_a_refusal_is_not_written_into_an_earlier_reply(start_gateway, a, connect):
    pause_streams(a)
    client = connect(start_gateway(a.config))
    client.sendall(REQUEST)
    read_until(client, b"data: 1\n\n\r\n")
    client.sendall(b"\0")
    assert client.makefile("rb").read() == b""


def test_a_body_is_not_late_while_an_earlier_reply_is_sent(start_gateway, a, connect):
    finish_stream = pause_streams(a)
    client = connect(start_gateway(a.config, client_timeout_s=0.5))
    client.sendall(REQUEST + HEAD)
    read_until(client, b"data: 1\n\n\r\n")
    time.sleep(2.5)
    finish_stream()
    assert b"408" not in read_until(client, b"[DONE]").partition(b"[DONE]")[0]
