"""What a caller with no key, or a wrong one, can learn or take up."""

import asyncio
import os
import pty
import re
import subprocess

import pytest

from tests.proxying import (
    COMPLETION,
    answer,
    bearer,
    complete,
    count_calls,
    held,
    need_key,
    never_answer,
    refusal,
    send_and_stay,
)
from tests.servers import KVFOLD, Client, gateway_process, wait_until
from tests.wire import prompt

WRONG = [{}, bearer("wrong"), {"x-api-key": "wrong"}, {"authorization": b"Bearer \xff"}]
READING = ["GET /kv/v1/pods", "GET /kv/v1/status", "GET /kv/v1/decisions", "GET /kv/v1/history"]
READING += ["POST /kv/v1/score", "POST /kv/compat/query", "GET /kv/compat/workers"]
CHANGING = ["POST /kv/v1/pods", "DELETE /kv/v1/pods/a", "GET /kv/v1/snapshot"]
CHANGING += ["POST /kv/compat/register", "POST /kv/compat/unregister"]


@pytest.fixture
def keyed(start_gateway, a, b):
    """kvfold knows the first of the pods' two keys."""
    for pod in (a, b):
        need_key(pod, "first", "second")
    gateway = start_gateway(a.config, b.config, pod_api_key="first", max_held_requests=4)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 4)
    return gateway


def statuses(client, routes, headers=None):
    body = {"tokens": [1], "model_name": "m", "token_ids": [1]}
    return {
        client.request(*each.split(), json=body, headers=headers).status_code for each in routes
    }


def said_by(reply):
    ours = {name for name in reply.headers if name.startswith("x-kvfold")}
    return reply.status_code, ours - {"x-kvfold-request-id"}


@pytest.mark.parametrize("headers", WRONG)
def test_a_wrong_key_learns_nothing_and_reaches_no_pod(keyed, a, b, headers):
    bodies = [COMPLETION, {"prompt": [1]}, {"model": "nope"}, []]
    routes = ["/v1/completions", "/v1/embeddings", "/rerank", "/tokenize", "/generate"]
    replies = [keyed.post(r, json=body, headers=headers) for r in routes for body in bodies]
    pages = ["/v1/models", "/v1/models/m", "/v1/models/nope", "/v1/responses/resp_1"]
    replies += [keyed.get(page, headers=headers) for page in pages]
    assert [said_by(reply) for reply in replies] == [(401, set())] * len(replies)
    assert (len({reply.text for reply in replies}), a.requests + b.requests) == (1, [])
    assert [(pod["healthy"], pod["problem"]) for pod in keyed.pods()] == [(True, None)] * 2


@pytest.mark.parametrize("key", ["first", "second"])
def test_any_key_of_the_pods_works_and_is_seldom_asked_about(keyed, a, key):
    asked = count_calls(a, "/v1/models")
    keyed.headers.update(bearer(key))
    assert {complete(keyed).headers["x-kvfold-hit-tokens"] for _ in range(30)} == {"64"}
    assert [card["id"] for card in keyed.get("/v1/models").json()["data"]] == ["m"]
    assert len(asked.calls) < 10


@pytest.mark.parametrize("status", [400, 401, 403, 429, 500])
def test_a_pods_own_refusal_does_not_show_the_hit(gateway, a, b, status):
    a.cache(gateway, 4)
    a.reply = b.reply = answer(status)
    shown = set() if status in (401, 403) else {"x-kvfold-pod"}
    assert said_by(complete(gateway)) == (status, shown)


def test_a_key_opens_only_the_models_whose_pods_take_it(start_gateway, a, b):
    b.pages["/v1/models"] = {"data": [{"id": "private", "root": "/weights/private"}]}
    need_key(b, "theirs")
    gateway = start_gateway(a.config, b.config | {"api_key": "theirs"})
    for headers, names in (({}, ["m"]), (bearer("theirs"), ["m", "private"])):
        listed = gateway.get("/v1/models", headers=headers).json()["data"]
        assert [card["id"] for card in listed] == names
    assert (complete(gateway).status_code, said_by(complete(gateway, model="private"))) == (
        200,
        (401, set()),
    )
    assert "private" not in complete(gateway, model=None).text


def test_a_key_that_the_pods_drop_stops_working(start_gateway, a, monkeypatch):
    monkeypatch.setattr("kvfold.router.auth.client_keys.ACCEPTED_S", 0.1)
    cards = a.pages["/v1/models"]
    need_key(a, "first", "second")
    gateway = start_gateway(a.config, pod_api_key="first")
    assert gateway.get("/v1/models", headers=bearer("second")).status_code == 200
    a.pages["/v1/models"] = cards
    need_key(a, "first")
    wait_until(lambda: gateway.get("/v1/models", headers=bearer("second")).status_code == 401)


def test_requests_with_no_key_take_no_place_in_the_queue(start_gateway, stack, a):
    a.reply = never_answer
    need_key(a, "key")
    gateway = start_gateway(a.config, pod_api_key="key", max_held_requests=4)
    right, long = b"authorization: Bearer key\r\n", {"prompt": prompt(25_000), "stream": True}
    send_and_stay(stack, gateway, long, headers=right)
    wait_until(lambda: a.running)
    keys = [b"", *(b"authorization: Bearer %d\r\n" % n for n in range(10))] * 2
    clients = [send_and_stay(stack, gateway, COMPLETION, headers=key) for key in keys]
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 401"}
    send_and_stay(stack, gateway, COMPLETION, headers=right)
    wait_until(lambda: held(gateway) == 1)


def test_a_pod_that_hangs_delays_no_new_key(keyed, a):
    a.pages["/v1/models"] = lambda request: asyncio.sleep(3600)
    assert keyed.get("/v1/models", headers=bearer("second"), timeout=4).status_code == 200


def test_on_a_keyless_gateway_only_reading_is_open(gateway, stack):
    """A proxy on the same machine looks just like this client."""
    local = stack.enter_context(Client(gateway.url))
    assert (statuses(local, READING), statuses(local, CHANGING)) == ({200}, {401})
    assert len(gateway.pods()) == 2


@pytest.mark.parametrize("how", ["pod_api_key", "api_key", "learned"])
def test_where_pods_have_a_key_everything_needs_the_admin_key(start_gateway, stack, a, how):
    need_key(a, "key")
    pod = a.config | {"model": "m"} | ({how: "key"} if how == "api_key" else {})
    gateway = start_gateway(pod, **({how: "key"} if how == "pod_api_key" else {}))
    local = stack.enter_context(Client(gateway.url))
    for headers in ({}, bearer("key")):
        assert statuses(local, [*READING, *CHANGING, "GET /kv/compat/health"], headers) == {401}
    assert statuses(gateway, READING) == {200}
    assert local.get("/v1/models", headers=bearer(gateway.admin_key)).status_code == 200


@pytest.mark.parametrize("options", [{}, {"admin_key": "chosen"}])
def test_the_right_key_works_behind_any_proxy(start_gateway, a, options):
    gateway = start_gateway(a.config, **options)
    headers = {"host": "127.0.0.1", "origin": "https://kv.example", "x-forwarded-for": "10.0.0.1"}
    key = bearer(options.get("admin_key") or gateway.admin_key)
    assert statuses(gateway, READING, headers | key) == {200}
    assert refusal(gateway.get("/kv/v1/pods", headers=headers | bearer("wrong"))) == 403


def test_the_key_that_it_makes_is_private_lasts_and_is_not_logged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    file, log, keys = tmp_path / "kvfold/admin.key", tmp_path / "log", []
    for mode in (0o600, 0o644, 0o600):
        with gateway_process(log) as (gateway, _):
            assert gateway.get("/kv/v1/snapshot").status_code == 200
        keys.append(file.read_text().strip())
        assert (file.stat().st_mode & 0o777, keys[-1] in log.read_text()) == (0o600, False)
        file.chmod(mode)
    assert (keys[0] == keys[1] != keys[2], len(keys[0]) >= 32) == (True, True)


def test_with_nowhere_to_keep_a_key_it_still_starts_and_stays_shut(start_gateway, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    gateway = start_gateway()
    assert statuses(gateway, CHANGING, {"authorization": "Bearer"}) == {401}


def test_a_terminal_is_shown_a_link_with_the_key(tmp_path, stack):
    ours, theirs = pty.openpty()
    stack.callback(os.close, ours)
    with (log := tmp_path / "log").open("w") as stderr:
        process = subprocess.Popen([*KVFOLD, "serve", "--port=0"], stdout=theirs, stderr=stderr)
    stack.callback(process.wait)
    stack.callback(process.kill)
    os.close(theirs)
    with open(ours, closefd=False) as terminal:
        url, key = re.search(r"(http\S+)/#key=(\S+)", terminal.readline()).groups()
    assert stack.enter_context(Client(url, key)).get("/kv/v1/snapshot").status_code == 200
    assert key not in log.read_text()
