"""A main process within the test's own, so that its constants and its calls can be reached."""

import asyncio
import os
import signal
import sys
import time
from functools import partial

import pytest
import trustme
from aiohttp import web

from kvfold.cli.worker import start_worker
from kvfold.config import ConfigError, Settings
from kvfold.indexer.service.indexer import Indexer
from kvfold.router.app import server, supervisor
from kvfold.router.routing.router import Router
from kvfold.router.workers.link import Link
from kvfold.router.workers.router import OUTPUT_S
from tests import workers
from tests.proxying import complete, routed, start_stream
from tests.servers import Client, wait_until


def settings_for(pod):
    return Settings(pods=[pod.config], port=0, admin_key="k")


def test_the_main_process_hears_of_a_stream_by_the_clock_and_not_by_the_chunk(
    stack, enter, a, monkeypatch
):
    heard = []
    monkeypatch.setattr(
        Router, "note_output", lambda _, route, is_progress: heard.append(is_progress)
    )
    gateway = stack.enter_context(Client(enter(workers.serving(settings_for(a), workers=2)), "k"))
    wait_until(lambda: gateway.get("/ready").is_success)

    async def stream_until_heard(request):
        reply = await start_stream(request)
        for sent in range(15_000):
            if sent >= 500 and any(heard):
                break
            await reply.write(b"data: 1\n\n")
            await asyncio.sleep(0.001)
        await reply.write(b"data: 1\n\ndata: [DONE]\n\n")
        return reply

    a.reply, began = stream_until_heard, time.monotonic()
    assert complete(gateway, stream=True).text.count("data:") > 500
    gateway.decisions(1)
    assert 2 <= sum(heard) <= len(heard) <= 3 + (time.monotonic() - began) / OUTPUT_S


def test_a_refusals_body_is_kept_if_it_comes_while_the_main_process_is_asked(
    stack, enter, a, monkeypatch
):
    was_asked, retry = asyncio.Event(), Router.retry

    async def refuse(request):
        reply = web.StreamResponse(status=400, headers={"content-length": "8"})
        await reply.prepare(request)
        await reply.write(b"too ")
        await was_asked.wait()
        await reply.write(b"long")
        return reply

    async def retry_slowly(*arguments, **options):
        was_asked.set()
        await asyncio.sleep(0.1)
        return await retry(*arguments, **options)

    monkeypatch.setattr(Router, "retry", retry_slowly)
    gateway = stack.enter_context(Client(enter(workers.serving(settings_for(a), workers=2)), "k"))
    wait_until(lambda: gateway.get("/ready").is_success)
    a.reply = refuse
    reply = complete(gateway)
    assert (reply.status_code, reply.text) == (400, "too long")


def test_a_large_reply_crosses_the_link_in_pieces(stack, enter, a, monkeypatch):
    column, sizes, data_received = os.urandom(8 << 20), [], Link.data_received

    def measured(link, data):
        data_received(link, data)
        sizes.append(len(link._partial))

    monkeypatch.setattr(Link, "data_received", measured)
    monkeypatch.setattr(Indexer, "snapshot", lambda _: iter([b"a", memoryview(column), b"", b"z"]))
    gateway = stack.enter_context(Client(enter(workers.serving(settings_for(a), workers=2)), "k"))
    assert gateway.get("/kv/v1/snapshot").content == b"a" + column + b"z"
    assert max(sizes) < 1 << 20


def test_a_worker_that_cannot_follow_a_reload_does_not_go_on_with_the_old_key(
    stack, enter, portal, a, tmp_path, caplog
):
    trustme.CA().cert_pem.write_to_path(pem := tmp_path / "ca.pem")
    whole, old = pem.read_text(), Settings(pods=[a.config], port=0, admin_key="k", pod_ca=pem)
    app = workers.app_for(old, 2)

    async def start_with_the_whole_file(*files):
        pem.write_text(whole)
        return await workers.start_thread(*files)

    url = enter(server.serving(old, app, workers=(1, start_with_the_whole_file)))
    app.state.reloader.steps.append(lambda _: partial(pem.write_text, "half written"))
    portal.call(app.state.reloader.reload, old.model_copy(update={"admin_key": "new"}))
    wait_until(lambda: "no PEM certificate" in caplog.text)
    gateway = stack.enter_context(Client(url, "new", headers={"connection": "close"}))
    wait_until(lambda: gateway.get("/kv/v1/status").json()["workers"]["replaced"])
    assert gateway.score([1])["pods"]


def test_a_worker_that_hangs_is_replaced(stack, enter, a, monkeypatch):
    monkeypatch.setattr(supervisor, "CHECK_S", 0.05)
    monkeypatch.setattr(supervisor, "MAX_STARTING", 2000)
    monkeypatch.setattr(supervisor, "ANSWER_S", 0.2)

    async def start_with_patience(*files):  # a sound worker is not killed on a busy machine
        monkeypatch.setattr(supervisor, "MAX_UNANSWERED", 10_000)
        return await start_worker(*files)

    url = enter(server.serving(settings_for(a), workers=(1, start_with_patience)))
    gateway = stack.enter_context(Client(url, "k", headers={"connection": "close"}))
    (pid,) = gateway.get("/kv/v1/status").json()["workers"]["pids"]
    os.kill(pid, signal.SIGSTOP)
    monkeypatch.setattr(supervisor, "MAX_UNANSWERED", 20)
    status = gateway.get("/kv/v1/status", timeout=100).json()["workers"]  # it waits in the port
    assert (status["replaced"], pid in status["pids"]) == (1, False)
    assert routed(complete(gateway)) == ("a", 0)


def test_a_worker_that_cannot_start_stops_the_gateway(enter, a, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(ConfigError, match="a worker cannot start: it ended with exit status 1"):
        enter(server.serving(settings_for(a), workers=(2, start_worker)))


def test_a_worker_of_another_release_does_not_serve(enter, a, monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "_VERSION", "0.0.0")
    with pytest.raises(ConfigError, match="exit status 2"):
        enter(server.serving(settings_for(a), workers=(1, start_worker)))
    assert "kvfold 0.0.0 runs, but another release is installed" in capfd.readouterr().err
