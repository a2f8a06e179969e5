"""The fast paths are taken on the pinned uvicorn, and kvfold still serves on one that differs."""

import asyncio
import contextvars
import re
import shutil
import socket
import ssl
import struct
import time
from functools import partial
from pathlib import Path

import pytest
import trustme
import uvicorn
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from kvfold.config import Settings
from kvfold.router.app.app import create_app
from kvfold.router.app.server import serving
from kvfold.router.net.listener import BACKLOG, listen
from kvfold.router.net.uvicorn_adapter import connection, internals, server
from tests.proxying import (
    COMPLETION,
    complete,
    events,
    in_flight,
    never_answer,
    routed,
    send_and_stay,
    start_stream,
)
from tests.servers import Client, gateway_process, wait_until
from tests.workers import WORKERS

ROOT = Path(__file__).parents[3]
SCORE_HEAD = b"POST /kv/v1/score HTTP/1.1\r\nhost: localhost\r\ncontent-length: 14\r\n\r\n"


@pytest.fixture
def asgi_calls(monkeypatch):
    """Records what completions and scores pass to ASGI's `send`, and their calls of `receive`."""
    calls, send, receive = [], RequestResponseCycle.send, RequestResponseCycle.receive

    def record(cycle, call):
        if cycle.scope["method"] == "POST":
            calls.append(call)

    async def recorded_send(cycle, message):
        record(cycle, message.get("body", "start"))
        await send(cycle, message)

    async def recorded_receive(cycle):
        record(cycle, "receive")
        return await receive(cycle)

    # It would start a request whose body is a moment behind its head.
    monkeypatch.setattr(connection.ClientConnection, "check_deadline", lambda *_: None)
    monkeypatch.setattr(RequestResponseCycle, "send", recorded_send)
    monkeypatch.setattr(RequestResponseCycle, "receive", recorded_receive)
    return calls


def test_the_pinned_release_has_all_the_internals():
    assert internals.MISSING == []


def test_no_other_package_imports_uvicorn():
    files = [file for marker in ROOT.glob("*/py.typed") for file in marker.parent.rglob("*.py")]
    imports = re.compile(r"^\s*(from|import) uvicorn\b", re.MULTILINE)
    assert {f.parent.name for f in files if imports.search(f.read_text())} == {"uvicorn_adapter"}


def test_a_whole_reply_is_written_without_asgi(start_gateway, a, asgi_calls):
    gateway = start_gateway(a.config)  # not in a fixture, or pytest would turn on the access log
    assert complete(gateway).json() == {"from": "a"}
    assert gateway.score([1])["pods"]
    assert asgi_calls == []


def test_the_chunks_of_a_stream_are_written_without_asgi(start_gateway, a, asgi_calls):
    was_read, later = asyncio.Semaphore(0), [b"data: 2\n\n", b"data: 3\n\n"]

    async def stream(request):
        reply = await start_stream(request)
        for chunk in later:
            await was_read.acquire()
            await reply.write(chunk)
        await was_read.acquire()
        return reply

    a.reply, chunks = stream, []
    with start_gateway(a.config).stream("POST", "/v1/completions", json=COMPLETION) as reply:
        for chunk in reply.iter_raw():
            chunks.append(chunk)
            a.call_soon(was_read.release)
    assert chunks == [b"data: 1\n\n", *later]
    assert asgi_calls == [b""]  # which ends it


def test_a_client_that_leaves_is_noticed_without_a_task(start_gateway, stack, a, asgi_calls):
    a.reply = never_answer
    gateway = start_gateway(a.config)
    with send_and_stay(stack, gateway, COMPLETION):
        wait_until(lambda: a.running == 1)
    wait_until(lambda: a.running == in_flight(gateway) == 0)
    assert asgi_calls == []  # a task would wait in `receive`


def connect(gateway):
    return socket.create_connection(("127.0.0.1", gateway.base_url.port), 15)


def test_a_small_body_that_follows_its_head_is_not_waited_for_by_a_task(
    start_gateway, a, asgi_calls
):
    with connect(start_gateway(a.config)) as client:
        for piece in SCORE_HEAD, b'{"tokens"', b":[1]}":
            time.sleep(0.02)
            client.sendall(piece)
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
    assert asgi_calls == []


def test_a_head_is_refused_though_its_small_body_never_comes(gateway):
    with connect(gateway) as client:
        client.sendall(b"POST /nowhere HTTP/1.1\r\ncontent-length: 14\r\n\r\n")
        assert client.recv(4096).startswith(b"HTTP/1.1 40")


def test_an_idle_connection_outlasts_the_limit_on_stalls_and_is_then_closed(
    start_gateway, a, monkeypatch
):
    monkeypatch.setattr(connection, "KEEPALIVE_S", 2.5)
    with connect(start_gateway(a.config, client_timeout_s=0.5)) as client:
        started = time.monotonic()
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200")
    assert time.monotonic() - started >= 2.5


@pytest.mark.parametrize("event", ["shutdown", "bad request", "half-close"])
def test_a_reply_that_waits_for_its_write_is_not_lost(start_gateway, a, monkeypatch, event):
    write_soon = connection.ClientConnection.write_soon

    def interrupted(connection, reply):
        then = {
            "shutdown": connection.shutdown,
            "bad request": partial(connection.data_received, b"\0"),
            "half-close": lambda: connection.eof_received() or connection.transport.close(),
        }
        connection.loop.call_soon(then[event])
        write_soon(connection, reply)

    gateway = start_gateway(a.config)
    with connect(gateway), connect(gateway) as client:
        monkeypatch.setattr(connection.ClientConnection, "write_soon", interrupted)
        client.sendall(SCORE_HEAD + b'{"tokens":[1]}')
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200")


def test_the_port_keeps_its_backlog(enter):
    settings = Settings(port=0)
    enter(serving(settings, listener=(listener := listen(settings))))
    info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 32)
    (backlog,) = struct.unpack_from("I", info, 28)  # a listener's `tcpi_sacked`
    assert backlog == min(BACKLOG, int(Path("/proc/sys/net/core/somaxconn").read_text()))


def test_a_connections_requests_share_a_task_but_no_context_variable(enter, stack):
    settings, user, seen = Settings(port=0), contextvars.ContextVar("user", default=None), []
    app = create_app(settings)

    @app.get("/as")
    async def act_as(name: str = ""):
        seen.append((asyncio.current_task(), user.get()))
        if name:
            user.set(name)

    gateway = stack.enter_context(Client(enter(serving(settings, app))))
    for query in "", "?name=a", "":
        assert gateway.get("/as" + query).is_success
    (first, second, third), users = zip(*seen, strict=True)
    assert (first is second, second is third, set(users)) == (True, False, {None})
    gateway.close()
    wait_until(third.done)


@pytest.mark.parametrize("renamed", ["message_event", "httptools_impl", "expect_100_continue"])
def test_on_a_release_that_differs_it_warns_once_and_serves(
    a, stack, tmp_path, monkeypatch, renamed
):
    copy = shutil.copytree(Path(uvicorn.__file__).parent, tmp_path / "uvicorn")
    for file in list(copy.rglob("*.py")):
        file.write_text(file.read_text().replace(renamed, "another_name"))
        file.rename(file.with_stem(file.stem.replace(renamed, "another_name")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log = tmp_path / "log"
    gateway, _ = stack.enter_context(gateway_process(log, "--pod", a.url))
    assert complete(gateway).json() == {"from": "a"}
    a.reply = events(b"data: 1\n\n", 0.05, b"data: 2\n\n", 0.05, b"data: [DONE]\n\n")
    assert complete(gateway, stream=True).content == b"data: 1\n\ndata: 2\n\ndata: [DONE]\n\n"
    a.reply = never_answer
    with send_and_stay(stack, gateway, COMPLETION):
        wait_until(lambda: a.running == 1)
    wait_until(lambda: a.running == in_flight(gateway) == 0)
    warning, *others = [line for line in log.read_text().splitlines() if "uvicorn" in line]
    assert 1 + len(others) == WORKERS  # one for each process that serves
    assert re.search(f"WARNING .*{renamed}.* plain ASGI.*client_timeout_s", warning)


def test_plain_asgi_still_serves_https(start_gateway, a, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "MISSING", ["something"])
    authority, trust, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "cert.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust)
    url = start_gateway(a.config, tls_cert=pem).base_url
    with Client(url, verify=trust) as gateway:
        assert (url.scheme, routed(complete(gateway))) == ("https", ("a", 0))
