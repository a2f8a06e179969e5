import hashlib
import json
import signal

import pytest
from aiohttp import web

from kvfold.router.api.inference import APIS, BY_LOAD, UPLOADS
from kvfold.router.net.bodies import INLINE_BYTES
from tests.proxying import answer, bearer, need_key, refusal
from tests.router.tenants.teams import CHAT, A, B, ask, headers_at, sent, teams
from tests.servers import gateway_process, wait_until


@pytest.mark.parametrize(
    "headers",
    [A, {"x-api-key": "key-a"}, {"authorization": "bEARER  key-a"}, A | {"x-api-key": "unused"}],
)
def test_a_pod_gets_its_own_key_and_never_the_clients(start_gateway, a, headers):
    need_key(a, "pods")
    gateway = start_gateway(a.config, tenants=teams(), pod_api_key="pods")
    assert ask(gateway, headers).status_code == 200
    assert headers_at(a).getall("authorization") == ["Bearer pods"]
    assert "x-api-key" not in headers_at(a)
    assert gateway.decisions(1)[0]["tenant"] == "a"


def test_a_pod_without_a_key_gets_none_even_after_one_that_has_one(start_gateway, a, b):
    async def fail(request):
        return web.Response(status=503)

    a.reply = fail
    gateway = start_gateway(a.config | {"api_key": "of-a"}, b.config, tenants=teams())
    for _ in range(4):
        assert ask(gateway, A).status_code == 200
    assert {request.headers["authorization"] for request, _ in a.requests} == {"Bearer of-a"}
    assert not any("authorization" in request.headers for request, _ in b.requests)


def test_an_unknown_key_reaches_no_pod_on_any_route(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams(), pod_api_key="pods", admin_key="admin")
    hashed = "sha256:" + hashlib.sha256(b"key-a").hexdigest()
    wrong = [{}, bearer("nope"), bearer("pods"), bearer(hashed), {"authorization": "Basic key-a"}]
    for headers in (*wrong, bearer("admin"), A | {"x-api-key": "key-b"}):
        for route in (*APIS, *BY_LOAD, *UPLOADS, "/v1/responses/resp_1/cancel"):
            assert ask(gateway, headers, route).status_code == 401
        assert gateway.get("/v1/responses/resp_1", headers=headers).status_code == 401
    assert {gateway.get("/v1/models", headers=headers).status_code for headers in wrong} == {401}
    assert ask(gateway, {}, "/v1/messages").json()["error"]["type"] == "authentication_error"
    assert a.requests == []


def test_a_tenants_key_opens_nothing_under_kv(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams())
    for path in ("/kv/v1/decisions", "/kv/v1/tenants", "/kv/v1/pods"):
        assert gateway.get(path, headers=A).status_code == 401
        assert gateway.get(path).status_code == 200


def test_a_proxy_names_the_tenant(start_gateway, a):
    tenants = {"a": {"keys": ["key-a"]}, "équipe": {}}
    gateway = start_gateway(a.config, tenants=tenants, tenant_header="X-Team")
    assert ask(gateway, {"x-team": "équipe".encode(), **bearer("a-jwt")}).status_code == 200
    assert not {"x-team", "authorization"} & {name.lower() for name in headers_at(a)}
    assert ask(gateway, A).status_code == 200
    assert [each["tenant"] for each in gateway.decisions(2)] == ["équipe", "a"]
    twice = [("x-team", "a"), ("x-team", "équipe".encode())]
    for headers in ({}, {"x-team": "c"}, twice, A | {"x-team": "équipe".encode()}):
        assert refusal(ask(gateway, headers)) == 401
    assert len(a.requests) == 2


def test_a_pod_renders_a_tenants_prompt_with_its_own_key(start_gateway, a):
    keys = []

    async def render(request):
        keys.append(request.headers.get("authorization"))
        return web.json_response({"token_ids": [1, 2, 3]})

    a.pages["/v1/chat/completions/render"] = render
    gateway = start_gateway(a.config, tenants=teams(), pod_api_key="pods")
    assert ask(gateway, A, "/v1/chat/completions", CHAT).status_code == 200
    assert keys == ["Bearer pods"]


def test_a_tenant_sees_and_uses_only_its_models(start_gateway, a):
    a.pages["/v1/models"]["data"] += [{"id": "private", "parent": "m"}]
    gateway = start_gateway(a.config, tenants=teams(b={"models": ["m"]}))

    def listed(headers):
        return [card["id"] for card in gateway.get("/v1/models", headers=headers).json()["data"]]

    assert (listed(A), listed(B)) == (["m", "private"], ["m"])
    assert gateway.get("/v1/models/private", headers=B).status_code == 404
    for fields in ({"model": "private"}, {"model": "unknown"}, {"lora_path": ["private"]}):
        assert refusal(ask(gateway, B, **fields)) == 403
    assert a.requests == []
    assert ask(gateway, A, model="private").status_code == ask(gateway, B).status_code == 200


def test_a_form_cannot_name_a_second_model(start_gateway, a):
    models = []

    async def transcribe(request):
        models.append(request.headers["content-type"])
        return web.json_response({})

    a.reply = transcribe
    gateway = start_gateway(a.config, tenants=teams(b={"models": ["m"], "allow_unsalted": True}))
    form = {"data": {"model": ["m", "private"]}, "files": {"file": b"sound"}}
    assert gateway.post("/v1/audio/transcriptions", headers=B, **form).status_code == 200
    boundary = models[0].partition("boundary=")[2].encode()
    assert a.requests[0][1].endswith(b'name="model"\r\n\r\nm\r\n--%b--\r\n' % boundary)


@pytest.mark.parametrize(
    ("least", "asked", "header", "in_body", "in_header"),
    [
        (0, {}, None, None, None),
        (0, {"priority": -5}, None, 0, None),
        (0, {"priority": "-5.0"}, None, 0, None),
        (0, {"priority": 7}, None, 7, None),
        (0, {}, "-5", None, "0"),
        (0, {"priority": -5}, "junk", 0, "0"),
        (-2, {"priority": -5}, None, -2, None),
        (-2, {}, None, None, None),
        (3, {}, None, 3, "3"),
    ],
)
def test_a_priority_is_no_better_than_the_tenants(
    start_gateway, a, least, asked, header, in_body, in_header
):
    gateway = start_gateway(a.config, tenants=teams({"min_priority": least}))
    ask(gateway, A | ({"x-vllm-priority": header} if header else {}), **asked)
    assert (sent(a).get("priority"), headers_at(a).get("x-vllm-priority")) == (in_body, in_header)


def test_with_nothing_set_a_request_passes_unchanged(start_gateway, a):
    raw = b'{ "model":"m", "prompt":[1], "stream":true, "priority":-5, "cache_salt":"s" }'
    start_gateway(a.config).post("/v1/completions", content=raw, headers=A)
    assert (a.requests[0][1], headers_at(a)["authorization"]) == (raw, "Bearer key-a")


def test_a_reload_changes_keys_and_keeps_the_cache_and_what_is_owed(tmp_path, a):
    keys, file = tmp_path / "keys", tmp_path / "kvfold.yaml"
    keys.write_text("key-a\n")
    tenants = {"a": {"keys": [f"file:{keys}"]}, "b": {"keys": "key-b", "tokens_per_minute": 100}}
    file.write_text(json.dumps({"pods": [a.url], "tenants": tenants}))
    with gateway_process(tmp_path / "log", "--config", str(file)) as (gateway, process):
        a.reply = answer(200, b'{"usage": {"prompt_tokens": 65, "completion_tokens": 9935}}')
        assert ask(gateway, B).status_code == ask(gateway, A).status_code == 200
        salt = sent(a)["cache_salt"]
        keys.write_text("new\n")
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: ask(gateway, bearer("new")).is_success)
        assert sent(a)["cache_salt"] == salt
        assert (refusal(ask(gateway, A)), refusal(ask(gateway, B))) == (401, 429)
        keys.write_text("")
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: gateway.metric("reload_failures_total"))
        assert (ask(gateway, bearer("new")).status_code, refusal(ask(gateway, {}))) == (200, 401)


def test_a_name_that_is_not_unicode_breaks_no_page(start_gateway, a):
    gateway = start_gateway(a.config)
    assert gateway.post("/v1/completions", content=b'{"model": "\\ud800"}').status_code == 404
    assert gateway.decisions(1)[0]["requested_model"] == "?"


def test_a_client_cannot_make_up_a_metrics_label(start_gateway, a):
    a.pages["/v1/models"]["data"] += [{"id": "tuned", "parent": "m"}]
    gateway = start_gateway(a.config, tenants=teams())
    body = {"model": "made-up", "lora_path": "tuned", "input_ids": [1]}
    assert ask(gateway, A, "/generate", body).status_code == 200
    assert gateway.decisions(1)[0]["requested_model"] == "tuned"
    assert "made-up" not in gateway.get("/metrics").text


@pytest.mark.parametrize(
    "shape",
    [
        '{"model": %s}',
        '{"model": "m", "lora_path": %s}',
        '{"model": "chat", "prompt": %s}',
        '{"model": "m", "messages": [{"content": [{"uuid": %s}]}]}',
    ],
)
def test_a_deep_body_is_not_kvfolds_failure(start_gateway, a, shape):
    tenants, aliases = teams({"models": ["m", "chat"]}), {"chat": {"m": 1, "new": 1}}
    gateway = start_gateway(a.config, tenants=tenants, aliases=aliases)
    for depth in range(950, 1000, 4):  # a large body is parsed in a thread, with a short stack
        raw = shape % ("[" * depth + "]" * depth) + " " * INLINE_BYTES
        assert gateway.post("/v1/completions", content=raw, headers=A).status_code < 500
