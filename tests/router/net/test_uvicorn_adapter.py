"""The fast paths are taken on the pinned uvicorn, and kvfold still serves on one that differs."""

import asyncio
import re
import shutil
import ssl
from pathlib import Path

import pytest
import trustme
import uvicorn
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from kvfold.router.net import uvicorn_adapter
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

ROOT = Path(__file__).parents[3]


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

    monkeypatch.setattr(RequestResponseCycle, "send", recorded_send)
    monkeypatch.setattr(RequestResponseCycle, "receive", recorded_receive)
    return calls


def test_the_pinned_release_has_all_the_internals():
    assert uvicorn_adapter._MISSING == []


def test_no_other_module_imports_uvicorn():
    files = [file for marker in ROOT.glob("*/py.typed") for file in marker.parent.rglob("*.py")]
    imports = re.compile(r"^\s*(from|import) uvicorn\b", re.MULTILINE)
    assert [f.name for f in files if imports.search(f.read_text())] == ["uvicorn_adapter.py"]


def test_a_whole_reply_is_written_without_asgi(start_gateway, a, asgi_calls):
    gateway = start_gateway(a.config)  # not in a fixture, or pytest would turn on the access log
    assert complete(gateway).json() == {"from": "a"}
    assert gateway.score([1])["pods"]
    assert set(asgi_calls) == {"receive"}


def test_the_later_chunks_of_a_stream_are_written_without_asgi(start_gateway, a, asgi_calls):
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
    assert [call for call in asgi_calls if call != "receive"] == ["start", chunks[0], b""]


def test_a_client_that_leaves_is_noticed_without_a_task(start_gateway, stack, a, asgi_calls):
    a.reply = never_answer
    gateway = start_gateway(a.config)
    with send_and_stay(stack, gateway, COMPLETION):
        wait_until(lambda: a.running == 1)
    wait_until(lambda: a.running == in_flight(gateway) == 0)
    assert asgi_calls == ["receive"]  # for the body; a task would wait in a second call


@pytest.mark.parametrize("renamed", ["message_event", "httptools_impl"])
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
    (warning,) = [line for line in log.read_text().splitlines() if "uvicorn" in line]
    assert re.search(f"WARNING .*{renamed}.* plain ASGI.*client_timeout_s", warning)


def test_plain_asgi_still_serves_https(start_gateway, a, tmp_path, monkeypatch):
    monkeypatch.setattr(uvicorn_adapter, "_MISSING", ["something"])
    authority, trust, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "cert.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust)
    url = start_gateway(a.config, tls_cert=pem).base_url
    with Client(url, verify=trust) as gateway:
        assert (url.scheme, routed(complete(gateway))) == ("https", ("a", 0))
