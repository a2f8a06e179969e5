"""A restart that keeps the port open: on SIGUSR2, or with a socket that systemd holds."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from kvfold.config import Settings
from kvfold.router.engines import client as engine_client
from kvfold.router.fleet import fleet
from tests.proxying import COMPLETION, complete, never_answer, pause_streams, routed
from tests.servers import KVFOLD, Client, gateway_process, patch_processes, wait_until
from tests.workers import serving

# What systemd does: the socket becomes descriptor 3, and the variables name the process.
ACTIVATE = (
    "import os, sys; os.dup2(int(sys.argv[1]), 3); "
    "os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS='1'); "
    "os.execv(sys.argv[2], sys.argv[2:])"
)


@pytest.mark.parametrize("workers", [1, 2])
def test_no_request_fails_during_a_restart(tmp_path, monkeypatch, a, workers):
    patch_processes(tmp_path, monkeypatch, {"net.uvicorn_adapter.server.LAST_REQUEST_S": 20})
    log, file, stop = tmp_path / "log", tmp_path / "settings.yaml", threading.Event()
    settings = {"pods": [a.config], "state_dir": str(tmp_path / "state")}
    file.write_text(json.dumps(settings))

    def keep_asking(headers):
        with Client(gateway.url, headers=headers) as client:
            return [routed(complete(client)) for _ in iter(stop.is_set, True)]

    flags = "--config", file, f"--workers={workers}"
    with gateway_process(log, *flags) as (gateway, process), ThreadPoolExecutor() as pool:
        gateway.get("/health", headers={"connection": "close"})  # or the stop would wait for it
        asking = [pool.submit(keep_asking, each) for each in ({}, {"connection": "close"})]
        try:
            wait_until(lambda: len(a.requests) > 10)
            file.write_text(json.dumps(settings | {"max_blocks_per_pod": 1}))  # no reload takes it
            process.send_signal(signal.SIGUSR2)
            wait_until(lambda: log.read_text().count("listening on") == 2, 60)
            served = len(a.requests)
            wait_until(lambda: len(a.requests) > served + 10)
        finally:
            stop.set()
        assert sum(len(each.result()) for each in asking) == len(a.requests)
        assert process.poll() is None
        assert sum(a.cache(gateway, 4)["blocks"].values()) <= 1


def test_a_start_waits_for_its_only_pod_to_answer(stack, enter, a, monkeypatch):
    async def late(request):
        await asyncio.sleep(0.5)
        return web.Response()

    monkeypatch.setattr(fleet, "FIRST_PROBE_WAIT_S", 0)
    a.pages["/health"] = late
    gateway = stack.enter_context(Client(enter(serving(Settings(pods=[a.config], port=0)))))
    assert routed(complete(gateway)) == ("a", 0)


def test_a_start_does_not_wait_for_a_pod_that_hangs_beside_a_sound_one(
    stack, enter, a, b, monkeypatch
):
    monkeypatch.setattr(fleet, "FIRST_PROBE_WAIT_S", 0)
    monkeypatch.setattr(fleet, "FIRST_POD_WAIT_S", 3600)
    monkeypatch.setattr(engine_client, "TIMEOUT_S", 3600)
    b.pages["/health"] = never_answer
    url = enter(serving(Settings(pods=[a.config, b.config], port=0)))
    assert routed(complete(stack.enter_context(Client(url)))) == ("a", 0)


def test_bad_settings_prevent_a_restart_and_a_stop_overrules_one(tmp_path, a):
    log, file = tmp_path / "log", tmp_path / "settings.yaml"
    file.write_text(good := json.dumps({"pods": [a.config]}))
    with gateway_process(log, "--config", file) as (gateway, process):
        file.write_text("pods: [")
        process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "there is no restart" in log.read_text())
        file.write_text(good)
        finish_stream = pause_streams(a)
        with gateway.stream("POST", "/v1/completions", json=COMPLETION) as stream:
            process.send_signal(signal.SIGUSR2)
            wait_until(lambda: "restarting" in log.read_text())
            process.terminate()
            finish_stream()
            assert stream.read().endswith(b"[DONE]\n\n")
        assert process.wait(20) == 0


def activated(listener):
    command = [sys.executable, "-c", ACTIVATE, str(listener.fileno()), *KVFOLD, "serve"]
    options = {"pass_fds": [listener.fileno()], "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **options)


def test_a_connection_waits_in_a_socket_that_outlives_the_gateway():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(2):
            with socket.create_connection(listener.getsockname(), 60) as client:
                client.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
                with activated(listener) as process:
                    try:
                        assert client.recv(100).startswith(b"HTTP/1.1 200")
                    finally:
                        process.terminate()


def test_a_socket_that_is_not_a_listener_is_refused():
    with socket.socket() as other, activated(other) as process:
        assert "it must listen on a TCP port" in process.communicate(timeout=60)[1]
        assert process.returncode == 2


def test_a_socket_open_to_others_is_refused_while_host_says_loopback():
    script = "import socket, sys; from tests.cli.test_restart import activated; "
    script += "sys.exit(activated(socket.create_server(('', 0))).communicate(timeout=60)[1])"
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    if done.stderr.startswith("unshare:"):
        pytest.skip("there are no network namespaces here")
    assert "listens on 0.0.0.0; set `host`" in done.stderr
