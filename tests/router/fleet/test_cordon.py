"""What a cordoned pod gets, and what it keeps."""

import asyncio
from functools import partial

from aiohttp import web

from kvfold.router.engines import client
from tests.disaggregated import handover_pods
from tests.proxying import (
    answer,
    bearer,
    complete,
    count_calls,
    gauges,
    held,
    never_answer,
    refusal,
    routed,
    send_and_stay,
)
from tests.servers import Client, wait_until
from tests.wire import prompt


def cordon(gateway, name, verb="cordon"):
    reply = gateway.post(f"/kv/v1/pods/{name}/{verb}")
    assert reply.status_code == 200, reply.text
    return reply.json()["pods"]


def test_it_stays_listed_with_its_index_and_gets_nothing(gateway, a):
    a.cache(gateway, 4)
    for _ in range(2):
        (entry,) = cordon(gateway, "a")
        assert (entry["cordoned"], entry["healthy"], entry["blocks"]) == (True, True, {"GPU": 4})
    assert [gateway.metric("pod_cordoned", pod=name) for name in "ab"] == [1, 0]
    assert routed(complete(gateway)) == ("b", 0)
    assert gateway.post("/v1/embeddings", json={"input": "x"}).json() == {"from": "b"}
    assert (gateway.score(prompt(4))["best"], gateway.hits(prompt(4))) == ("b", {"a": 64})
    query = {"model_name": "m", "token_ids": prompt(4)}
    assert gateway.post("/kv/compat/query", json=query).json()["scores"] == {}
    for _ in range(2):
        assert not cordon(gateway, "a", "uncordon")[0]["cordoned"]
    assert routed(complete(gateway)) == ("a", 64)


def test_it_needs_the_admin_key_and_a_known_name(start_gateway, a):
    gateway = start_gateway(a.config | {"name": "rack/a:1"})
    for verb in ("cordon", "uncordon"):
        assert refusal(gateway.post(f"/kv/v1/pods/a/{verb}")) == 404
        with Client(gateway.url) as keyless:
            assert refusal(keyless.post(f"/kv/v1/pods/rack/a:1/{verb}")) == 401
        assert cordon(gateway, "rack/a:1", verb)[0]["name"] == "rack/a:1"


def test_it_is_no_last_resort_and_its_peer_is_not_ejected_in_its_favour(gateway, a, b):
    cordon(gateway, "a")
    b.reply = answer(500)
    assert {complete(gateway).status_code for _ in range(8)} == {500}
    b.reply = answer(200, b'{"error": {"code": 500}}')
    for _ in range(8):
        complete(gateway)
    assert gateway.metric("pod_ejections_total") == 0
    assert gateway.get("/ready").is_success
    cordon(gateway, "b")
    reply = complete(gateway)
    assert (refusal(reply), "cordoned" in reply.text, a.requests) == (503, True, [])
    assert gateway.score(prompt(1))["best"] is None
    assert [gateway.get(f"/ready?needs_pod={x}").status_code for x in (True, False)] == [503, 200]


def test_a_request_that_waits_for_it_goes_elsewhere(start_gateway, stack, a, b):
    gateway, a.reply = start_gateway(a.config, b.config, max_hold_s=600), never_answer
    cordon(gateway, "b")
    send_and_stay(stack, gateway, {"prompt": prompt(25_000), "stream": True})
    wait_until(lambda: a.running)
    waiting = send_and_stay(stack, gateway, {"prompt": prompt(2000, start=7)})
    wait_until(lambda: held(gateway))
    cordon(gateway, "a")
    assert (waiting.recv(12), len(a.requests)) == (b"HTTP/1.1 503", 1)
    assert gateway.pod("a")["in_flight"] == 1


def test_its_stored_responses_still_reach_it(gateway, a, b):
    async def respond(request):
        return web.json_response({"id": "resp_1"})

    a.reply = a.pages["/v1/responses/resp_1"] = respond
    cordon(gateway, "b")
    gateway.post("/v1/responses", json={"input": "hi"})
    cordon(gateway, "a")
    cordon(gateway, "b", "uncordon")
    replies = [
        gateway.get("/v1/responses/resp_1"),
        gateway.post("/v1/responses/resp_1/cancel"),
        gateway.post("/v1/responses", json={"input": "more", "previous_response_id": "resp_1"}),
        gateway.post("/v1/responses", json={"input": "hi"}),
    ]
    assert [routed(reply)[0] for reply in replies] == ["a", "a", "a", "b"]


def test_it_is_not_asked_to_tokenize(gateway, a, b):
    for pod in (a, b):
        pod.pages["/tokenize"] = {"tokens": [1, 2, 3]}
    asked = count_calls(a, "/tokenize")
    cordon(gateway, "a")
    for turn in range(8):
        assert routed(complete(gateway, prompt=f"text {turn}"))[0] == "b"
    assert (asked.calls, gateway.decisions(8)[-1]["prompt_tokens"]) == ([], 3)


def test_a_tenants_salt_is_checked_there_too(start_gateway, a, b):
    async def respond(request):
        return web.json_response({"id": (await request.json())["request_id"]})

    a.reply, a.pages["/version"] = respond, {"version": "0.29.0"}  # whose tools ignore the salt
    gateway = start_gateway(a.config, b.config, tenants={"t": {"keys": ["k" * 20]}})
    respond_to = partial(gateway.post, "/v1/responses", headers=bearer("k" * 20))
    cordon(gateway, "b")
    body = {"input": "more", "previous_response_id": respond_to(json={"input": "hi"}).json()["id"]}
    cordon(gateway, "a")
    cordon(gateway, "b", "uncordon")
    assert routed(respond_to(json=body))[0] == "a"
    assert not respond_to(json=body | {"tools": [{"type": "web_search_preview"}]}).is_success
    assert len(a.requests) == 2


def test_a_cordoned_prefill_pod_is_done_without(enter, start_gateway, tmp_path):
    prefill, decode = handover_pods(enter, tmp_path, "prefill", "decode")
    cordon(gateway := start_gateway(prefill.config, decode.config), prefill.name)
    assert routed(gateway.post("/v1/completions", json={"prompt": [5] * 500}))[0] == decode.name
    assert (prefill.prefills, decode.computed_alone) == (0, 1)


def test_it_outlasts_the_pods_restart_but_not_its_deletion(gateway, a):
    cordon(gateway, "a")
    for page, is_healthy in ((503, False), ({}, True)):
        a.pages["/health"] = page
        wait_until(lambda: gateway.pod("a")["healthy"] == is_healthy)  # noqa: B023
        assert gateway.pod("a")["cordoned"]
    gateway.delete("/kv/v1/pods/a")
    assert not gateway.post("/kv/v1/pods", json=a.config).json()["pods"][0]["cordoned"]


def test_a_check_asks_the_pod_at_once(gateway, a, monkeypatch):
    def check():
        found = gateway.get("/kv/v1/pods/a/check").json()
        return found["healthy"], found["idle"], found["engine_requests"]

    assert check() == (True, True, None)
    a.pages["/metrics"] = gauges(running=1, waiting=2)
    assert check() == (True, False, 3)
    monkeypatch.setattr(client, "TIMEOUT_S", 1)
    a.pages["/metrics"] = lambda _: asyncio.sleep(60)
    assert check() == (True, False, None)
    a.stop()
    assert check() == (False, True, None)
    assert refusal(gateway.get("/kv/v1/pods/c/check")) == 404
