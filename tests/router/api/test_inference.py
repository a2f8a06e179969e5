"""The allow-list, and stored responses."""

import json

import pytest
from aiohttp import web

from kvfold.router.api.inference import BY_LOAD, UPLOADS
from kvfold.router.fleet import response_owners
from kvfold.router.net import relay
from tests.proxying import complete, count_calls, refusal, routed
from tests.servers import wait_until


@pytest.fixture
def two_models(start_gateway, a, b):
    b.pages["/v1/models"] = {"data": [{"id": "other"}]}
    return start_gateway(a.config, b.config)


def test_other_inference_goes_to_a_pod_of_its_model(two_models, b):
    b.pages["/tokenize"] = b.generate
    for route in BY_LOAD:
        assert routed(two_models.post(route, json={"model": "other", "input": "x"})) == ("b", 0)
        assert two_models.post(route, json={"model": "nope"}).status_code == 404
    assert [request.path for request, _ in b.requests] == list(BY_LOAD)


@pytest.mark.parametrize("route", UPLOADS)
def test_an_upload_goes_unchanged_to_a_pod_of_its_model(two_models, b, route):
    files = {"file": ("model", bytes(range(256)) * 100)}
    request = two_models.build_request("POST", route, files=files, data={"model": "other"})
    sent = request.read()
    assert routed(two_models.send(request)) == ("b", 0)
    assert b.requests[0][1] == sent
    assert b.requests[0][0].headers["content-type"] == request.headers["content-type"]
    assert refusal(two_models.post(route, json={"model": "other"})) == 400


def test_requests_that_go_by_load_are_spread(gateway):
    pods = [routed(gateway.post("/v1/embeddings", json={"input": "x"}))[0] for _ in range(4)]
    assert sorted(pods) == ["a", "a", "b", "b"]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_no_other_route_reaches_a_pod(start_gateway, a, method):
    gateway = start_gateway(a.config)
    for route in (
        "/invocations",
        "/tokenizer_info",
        "/reset_prefix_cache",
        "/scale_elastic_ep",
        "/kv_event_sources",
        "/v1/load_lora_adapter",
        "/v1/fault_tolerance/apply",
        "/v1/chat/completions/render",
        "/v1/responses/%2E%2E",
        "/v1/responses/%2E%2E/cancel",
        "/v1/responses/..%2F..%2Fsleep",
    ):
        reply = gateway.request(method, route, json={})
        assert refusal(reply) in (404, 405)
        assert "x-kvfold-pod" not in reply.headers
    assert a.requests == []


def store_responses(pod, spell=json.dumps):
    async def reply(request):
        asked = json.loads(await request.read() or "{}")
        name = asked.get("request_id", f"resp_{pod.name}{len(pod.requests)}")
        pod.pages[f"/v1/responses/{name}"] = {"id": name}
        stream = web.StreamResponse(headers={"x-id": name})
        await stream.prepare(request)
        for character in spell({"output": [{"id": "msg_1"}], "id": name}):
            await stream.write(character.encode())
        return stream

    pod.reply = reply


def respond(gateway, **fields):
    reply = gateway.post("/v1/responses", json={"input": "Hi", **fields})
    return routed(reply)[0], reply.headers["x-id"]


@pytest.mark.parametrize("spell", [json.dumps, lambda r: f"data: {json.dumps({'response': r})}"])
def test_a_stored_response_is_continued_fetched_and_cancelled_on_its_pod(
    gateway, a, b, spell, monkeypatch
):
    monkeypatch.setattr(response_owners, "MAX_ASKED", 0)
    for pod in (a, b):
        store_responses(pod, spell)
    firsts = [respond(gateway, input=f"Hi {n}") for n in range(20)]
    firsts += [respond(gateway, input=f"Ho {n}", request_id=f"mine {n}?") for n in range(4)]
    assert {pod for pod, _ in firsts} == {"a", "b"}
    for home, name in firsts:
        path = "/v1/responses/" + name.replace("?", "%3F")
        assert gateway.get(path).json() == {"id": name}
        assert routed(gateway.post(f"{path}/cancel"))[0] == home
        for _ in range(3):
            pod, name = respond(gateway, previous_response_id=name)
            assert pod == home


def test_a_response_that_another_gateway_saw_is_looked_for(gateway, a, b):
    for pod in (a, b):
        store_responses(pod)
    b.pages["/v1/responses/resp_old"] = {}
    assert {respond(gateway, previous_response_id="resp_old")[0] for _ in range(4)} == {"b"}
    unknown = gateway.get("/v1/responses/resp_none")
    assert (unknown.status_code, unknown.headers["x-kvfold-pod"] in "ab") == (404, True)


def test_a_response_whose_pod_is_down_goes_to_no_other(gateway, a, b):
    for pod in (a, b):
        store_responses(pod)
    home, name = respond(gateway)
    (a if home == "a" else b).pages["/health"] = 503
    wait_until(lambda: not gateway.pod(home)["healthy"])
    assert refusal(gateway.post("/v1/responses", json={"previous_response_id": name})) == 503


def test_only_so_many_responses_are_remembered(gateway, a, b, monkeypatch):
    monkeypatch.setattr(response_owners, "MAX_REMEMBERED", 2)
    for pod in (a, b):
        store_responses(pod)
    made = [respond(gateway) for _ in range(3)]
    a.pages = b.pages = {"/health": {}, **{f"/v1/responses/{name}": {} for _, name in made}}
    asked = {name: count_calls(a, f"/v1/responses/{name}") for _, name in made}
    for _, name in reversed(made):
        gateway.get(f"/v1/responses/{name}")
    assert [len(asked[name].calls) > 1 for _, name in made] == [True, False, False]


def test_an_adapter_can_be_used_as_soon_as_a_pod_has_loaded_it(gateway, b):
    for name in ("sql", "poems", "law"):
        b.pages["/v1/models"]["data"].append({"id": name, "parent": "m"})
        assert {routed(complete(gateway, model=name)) for _ in range(3)} == {("b", 0)}


def test_a_response_of_another_model_is_left_to_that_models_pods(two_models, a, b):
    for pod in (a, b):
        store_responses(pod)
    _, name = respond(two_models, model="m")
    assert respond(two_models, model="other", previous_response_id=name)[0] == "b"


def test_a_long_id_reaches_a_pod_and_is_not_kept(start_gateway, a):
    gateway, path = start_gateway(a.config), "/v1/responses/" + "a b" * 500
    a.pages[path] = {"found": True}
    routed(complete(gateway))
    before = relay.quoted.cache_info().misses
    assert gateway.get(path).json() == {"found": True}
    assert relay.quoted.cache_info().misses == before
