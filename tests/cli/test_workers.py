"""`kvfold serve --workers 2`, as real processes. `make test-workers` runs the other tests so."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

import httpx
import pytest

from kvfold.config.tenants import key_hash
from tests.proxying import (
    COMPLETION,
    bearer,
    complete,
    held,
    in_flight,
    never_answer,
    pause_streams,
    refusal,
    routed,
    send_and_stay,
)
from tests.servers import KVFOLD, Client, gateway_process, patch_processes, run_kvfold, wait_until
from tests.wire import prompt


class TwoWorkers:
    def __init__(self, stack, folder, pins_clients=True, **settings):
        self._stack, self.log, self.file = stack, folder / "log", folder / "settings.yaml"
        self.file.write_text(json.dumps(settings))
        serving = gateway_process(self.log, "--config", self.file, "--workers", "2")
        self.gateway, self.main = stack.enter_context(serving)
        self.pids = self.status()["pids"]
        if pins_clients:
            self.one, self.other = map(self.client_of, self.pids)

    def status(self):
        with Client(self.gateway.url, self.gateway.admin_key) as client:
            return client.get("/kv/v1/status").json()["workers"]

    @contextlib.contextmanager
    def only(self, pid):
        """New connections go to that worker, since the other is stopped."""
        (other,) = set(self.pids) - {pid}
        os.kill(other, signal.SIGSTOP)
        try:
            wait_until(lambda: state_of(other) == "T")
            yield
        finally:
            os.kill(other, signal.SIGCONT)

    def client_of(self, pid):
        limits = httpx.Limits(keepalive_expiry=None)
        client = Client(self.gateway.url, self.gateway.admin_key, limits=limits)
        with self.only(pid):
            assert self._stack.enter_context(client).get("/health").status_code == 200
        return client


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def has_ended(pid):
    """Its files stay open until the last of its threads has gone."""
    try:
        return state_of(pid) == "Z" and len(list(Path(f"/proc/{pid}/task").iterdir())) <= 1
    except OSError:
        return True


@pytest.fixture
def start(stack, tmp_path, monkeypatch):
    def start(constants=(), **settings):
        patient = {"app.supervisor.ANSWER_S": 30}  # however busy the machine is
        patch_processes(tmp_path, monkeypatch, patient | dict(constants))
        return TwoWorkers(stack, tmp_path, **settings)

    return start


def test_workers_share_one_index_one_load_and_one_set_of_counts(start, a, b):
    two = start(pods=[a.config, b.config], log_requests=True)
    b.publisher.wait_for_subscriber()
    b.cache(two.one, 3)
    b.report(48)
    assert [routed(complete(each)) for each in (two.one, two.other)] == [("b", 48)] * 2
    assert two.one.hits(prompt(4)) == two.other.hits(prompt(4)) == {"b": 48}
    for client in (two.one, two.other):
        assert client.metric("requests_total", status="200") == 2
        assert client.metric("delivered_tokens_total") == 96
        assert client.get("/kv/v1/status").json()["rendering"]["sources"] == {"local": 2}
    assert len({each["number"] for each in two.one.decisions(2)}) == 2
    assert two.log.read_text().count("status=200") == 2

    finish_stream = pause_streams(b)
    with two.one.stream("POST", "/v1/completions", json=COMPLETION) as stream:
        assert in_flight(two.other) == 1
        (still_open,) = two.other.get("/kv/v1/decisions").json()["open"]
        assert still_open["id"] == stream.headers["x-kvfold-request-id"]
        finish_stream()
        stream.read()
    assert (in_flight(two.other), two.other.get("/kv/v1/decisions").json()["open"]) == (0, [])
    assert two.one.metric("workers") == 2
    assert two.one.metric("worker_cpu_seconds_total") > 0


@pytest.mark.parametrize("is_burst", [False, True])
def test_connections_are_spread_over_the_workers(start, stack, a, is_burst):
    # On a busy machine, a worker may be late enough to be passed over as one that hangs.
    two = start({"net.acceptor.PATIENCE_S": 3600}, pins_clients=False, pods=[a.config])
    address = "127.0.0.1", httpx.URL(two.gateway.url).port
    ask = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}"

    def connect():
        client = stack.enter_context(socket.create_connection(address, timeout=30))
        client.sendall(ask)
        return client

    clients = [connect() for _ in range(40)] if is_burst else (connect() for _ in range(40))
    ids = [re.search(rb"x-kvfold-request-id: (\w+)-", each.recv(4096))[1] for each in clients]
    assert len(by_worker := Counter(ids)) == 2
    assert min(by_worker.values()) >= 16


def test_a_limit_holds_over_all_workers_and_a_reload_reaches_each(start, a):
    team = {"keys": [key_hash(b"first-key")], "max_in_flight": 1}
    two = start(pods=[a.config], tenants={"team": team})

    def ask(client, key):
        return client.post("/v1/completions", json=COMPLETION, headers=bearer(key))

    for _ in range(20):
        assert [ask(each, "first-key").status_code for each in (two.one, two.other)] == [200, 200]
    finish_stream = pause_streams(a)
    with two.one.stream("POST", "/v1/completions", json=COMPLETION, headers=bearer("first-key")):
        assert refusal(ask(two.other, "first-key")) == 429
        finish_stream()

    team["keys"] = [key_hash(b"second-key")]
    two.file.write_text(json.dumps({"pods": [a.config], "tenants": {"team": team}}))
    two.main.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded the settings" in two.log.read_text())
    for client in map(two.client_of, two.pids):
        assert [ask(client, key).status_code for key in ("first-key", "second-key")] == [401, 200]


def test_a_worker_that_dies_is_replaced_and_all_that_it_had_is_freed(start, stack, a):
    team = {"keys": [key_hash(b"the-key")], "max_in_flight": 4}
    # The pod is taken to be slow, so that requests stay held. A stopped worker is not awaited.
    constants = {"scheduling.constants.FIRST_SPEED": 100.0, "app.supervisor.ANSWER_S": 1}
    two = start(constants, pods=[a.config], tenants={"team": team}, max_hold_s=600)
    text = {"model": "m", "prompt": "no tokenizer"}
    assert two.one.post("/v1/completions", json=text, headers=bearer("the-key")).is_success
    wait_until(lambda: two.other.metric("fallbacks_total") == 1)
    a.reply = never_answer
    with two.only(two.pids[0]):
        for first in range(4):
            body = {"model": "m", "prompt": prompt(2000, first), "stream": True}
            send_and_stay(stack, two.gateway, body, headers=b"authorization: Bearer the-key\r\n")
        wait_until(lambda: a.running and held(two.one) == 3)
    wait_until(lambda: (in_flight(two.other), held(two.other)) == (1, 3))

    os.kill(two.pids[0], signal.SIGKILL)
    wait_until(lambda: (in_flight(two.other), held(two.other), a.running) == (0, 0, 0))
    assert two.other.get("/kv/v1/tenants").json()["tenants"][0]["in_flight"] == 0
    assert two.other.metric("fallbacks_total") == 1
    assert two.other.metric("pod_failures_total") == 0
    wait_until(lambda: len(set(two.status()["pids"]) - {two.pids[0]}) == 2, 60)
    assert "signal 9 and 4 requests open" in two.log.read_text()
    assert two.other.metric("worker_restarts_total") == 1

    a.reply, survivor, two.pids = a.say_ok, two.pids[1], two.status()["pids"]
    new = two.client_of(*set(two.pids) - {survivor})
    assert new.post("/v1/completions", json=COMPLETION, headers=bearer("the-key")).is_success


def test_no_worker_outlives_the_main_process(start, a):
    two = start(pods=[a.config])
    pause_streams(a)
    with two.one.stream("POST", "/v1/completions", json=COMPLETION):
        two.main.kill()
        two.main.wait()
        wait_until(lambda: all(map(has_ended, two.pids)))
    with pytest.raises(httpx.ConnectError):
        two.other.get("/health")


def test_not_even_a_worker_that_hangs_outlives_the_main_process(start, a):
    two = start(pods=[a.config])
    os.kill(hung := two.pids[0], signal.SIGSTOP)
    try:
        two.main.kill()
        wait_until(lambda: state_of(hung) == "Z")
    finally:
        if state_of(hung) == "T":
            os.kill(hung, signal.SIGKILL)


def test_a_stop_that_reaches_workers_as_they_start_is_no_failure():
    command = [*KVFOLD, "serve", "--port", "0", "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as main:
        children = Path(f"/proc/{main.pid}/task/{main.pid}/children")
        try:
            wait_until(lambda: len(children.read_text().split()) == 2, 60)
        finally:
            os.killpg(main.pid, signal.SIGTERM)
        assert "cannot start" not in main.communicate(timeout=60)[1]
        assert main.returncode == 0


@pytest.mark.parametrize("goes_to_all", [False, True])
def test_a_stop_lets_every_workers_streams_finish(start, a, goes_to_all):
    two = start(pods=[a.config])
    finish_stream = pause_streams(a)
    with (
        two.one.stream("POST", "/v1/completions", json=COMPLETION) as one,
        two.other.stream("POST", "/v1/completions", json=COMPLETION) as other,
    ):
        for pid in [two.main.pid, *(two.pids if goes_to_all else ())]:  # as systemd sends it
            os.kill(pid, signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            two.main.wait(0.5)
        finish_stream()
        assert one.read() == other.read() == b"data: 1\n\ndata: [DONE]\n\n"
    assert two.main.wait(20) == 0
    assert {state_of(pid) for pid in two.pids} == {"Z"}
    assert "ERROR" not in two.log.read_text()


def test_one_worker_is_no_second_process(tmp_path):
    with gateway_process(tmp_path / "log", "--workers", "1") as (gateway, process):
        assert "workers" not in gateway.get("/kv/v1/status").json()
        children = Path(f"/proc/{process.pid}/task").glob("*/children")
        assert "".join(each.read_text() for each in children) == ""


@pytest.mark.parametrize("count", ["0", "-1", "1.5", "many", "257"])
def test_a_bad_number_of_workers_is_refused(count):
    done = run_kvfold("serve", "--port", "0", f"--workers={count}")
    assert (done.returncode, "neither `auto` nor a number" in done.stderr) == (2, True)
