"""A real Envoy, with the file in deploy/, and kvfold as its endpoint picker."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from aiohttp import web

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.fleet import prober
from tests.cluster import parts
from tests.cluster.parts import DESTINATION
from tests.disaggregated import handover_pods
from tests.proxying import (
    answer,
    bearer,
    count_calls,
    events,
    need_key,
    never_answer,
    send_and_stay,
)
from tests.scripted import usage
from tests.servers import Client, gateway_process, wait_until
from tests.wire import prompt

MODES = ["NONE", "FULL_DUPLEX_STREAMED"]


@pytest.fixture
def start_envoy(stack, tmp_path):
    def start(gateway, subset=None, **modes):
        picker_port = gateway.get("/kv/v1/status").json()["picker_port"]
        server = stack.enter_context(parts.envoy(tmp_path, picker_port, subset, **modes))
        return stack.enter_context(contextlib.closing(Client(f"http://127.0.0.1:{server.port}")))

    return start


@pytest.fixture
def gateway(start_gateway, a, b):
    return start_gateway(a.config, b.config, picker_port=0, drain_s=1)


def address_of(pod):
    return pod.url.removeprefix("http://")


def served_by(envoy, ids, **options):
    reply = envoy.post("/v1/completions", json={"prompt": ids}, **options)
    return reply.json()["from"] if reply.is_success else reply.status_code


@pytest.mark.parametrize("mode", MODES)
def test_streamed_chats_return_to_the_pod_that_was_picked(
    enter, start_gateway, start_envoy, tmp_path, mode
):
    pods = [enter(SimulatedPod(write_tokenizer(tmp_path))) for _ in range(3)]
    urls = [pod.url.replace("127.0.0.1", "localhost") for pod in pods]
    gateway = start_gateway(*urls, picker_port=0, tokenizer=str(tmp_path))
    wait_until(lambda: gateway.get("/ready").is_success)
    envoy, picked = start_envoy(gateway, response_body_mode=mode), []
    for chat in ["one", "two", "three", "one", "two", "three"]:
        body = {"messages": [{"role": "user", "content": f"{chat} " * 200}], "stream": True}
        body["stream_options"] = {"include_usage": True}
        reply = envoy.post("/v1/chat/completions", json=body)
        *_, last, done = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        cached = json.loads(last)["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert (done, int(reply.headers["x-kvfold-hit-tokens"])) == ("[DONE]", cached)
        picked.append((reply.headers["x-kvfold-pod"], cached > 150))
        wait_until(lambda: gateway.post("/kv/v1/score", json=body).json()["pods"][0]["hit_tokens"])  # noqa: B023
    assert picked[3:] == [(pod, True) for pod, _ in picked[:3]]
    delivered = [each["delivered_tokens"] is not None for each in gateway.decisions(6)]
    assert delivered == [mode != "NONE"] * 6
    assert [card["id"] for card in envoy.get("/v1/models").json()["data"]] == ["sim"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ending", ["finishes", "client leaves"])
def test_chunks_pass_as_they_come_and_are_load_until_the_end(gateway, start_envoy, a, mode, ending):
    a.cache(gateway, 3)
    may_end = asyncio.Event()

    async def stream(request):
        await (reply := web.StreamResponse()).prepare(request)
        await reply.write(b"data: {}\n\n")
        await may_end.wait()
        await reply.write(b"data: %b\n\n" % json.dumps({"usage": usage(49, 48)}).encode())
        return reply

    a.reply, envoy = stream, start_envoy(gateway, response_body_mode=mode)
    with envoy.stream(
        "POST", "/v1/completions", json={"prompt": prompt(3), "stream": True}
    ) as reply:
        assert next(chunks := reply.iter_bytes()) == b"data: {}\n\n"
        assert gateway.pod("a")["in_flight"] == 1
        if ending == "finishes":
            a.call_soon(may_end.set)
            assert b"cached_tokens" in b"".join(chunks)
    wait_until(lambda: gateway.pod("a")["in_flight"] == a.running == 0)
    assert gateway.decisions(1)[0]["status"] == 200


def test_a_large_body_arrives_exactly_but_for_what_is_reserved(gateway, start_envoy, a):
    a.cache(gateway, 3)
    kept = b'{ "prompt" :%b, "x":"%b"' % (json.dumps(prompt(3)).encode(), b"y" * (4 << 20))
    reply = start_envoy(gateway).post(
        "/v1/completions", content=kept + b',"kv_transfer_params":{}}'
    )
    assert (reply.json(), a.requests[0][1]) == ({"from": "a"}, kept + b"}")


def test_a_client_cannot_choose_the_pod_the_rank_or_an_admin_route(gateway, start_envoy, a, b):
    a.cache(gateway, 3)
    envoy = start_envoy(gateway)
    names = (DESTINATION, "x-envoy-original-dst-host", f"{DESTINATION}-subset")
    headers = dict.fromkeys(names, address_of(b)) | {"x-data-parallel-rank": "3"}
    assert served_by(envoy, prompt(3), headers=headers) == "a"
    seen = a.requests[0][0].headers
    assert (seen.getall(DESTINATION), seen.get("x-data-parallel-rank")) == ([address_of(a)], None)
    for path in ("/v1/load_lora_adapter", "/reset_prefix_cache", "/v1/responses/../x/cancel"):
        assert envoy.post(path, json={}, headers=headers).status_code == 404
    assert envoy.get("/v1/responses/resp_1").status_code == 404  # a pod's own answer
    assert (len(a.requests), b.requests) == (1, [])


def test_with_the_picker_gone_a_header_chooses_nothing(run_gateway, start_envoy, a):
    with run_gateway(a.config, picker_port=0) as gateway:
        envoy = start_envoy(gateway)
    assert served_by(envoy, [1], headers={DESTINATION: address_of(a)}) == 500
    assert a.requests == []


def test_stopping_one_of_two_pickers_fails_no_request(gateway, start_envoy, a, tmp_path):
    with gateway_process(tmp_path / "log", "--pod", a.url, "--picker-port", "0") as (
        other,
        process,
    ):
        envoy = start_envoy(gateway, other_picker=other.get("/kv/v1/status").json()["picker_port"])
        wait_until(lambda: served_by(envoy, [1]) and other.metric("prompt_tokens_total"))
        process.terminate()
        served = set()
        wait_until(lambda: served.add(served_by(envoy, [1])) or process.poll() is not None, 60)
        served |= {served_by(envoy, [1]) for _ in range(10)}
    assert (served, process.returncode) == ({"a", "b"}, 0)


def test_the_subset_hint_overrules_the_cache_and_an_empty_one_is_a_503(gateway, start_envoy, a, b):
    a.cache(gateway, 3)
    subsets = [address_of(b)], ["127.0.0.1"], [], ["127.0.0.1:1"]
    served = [served_by(start_envoy(gateway, subset), prompt(3)) for subset in subsets]
    assert served == ["b", "a", 503, 503]


def test_no_healthy_pod_is_a_503_and_a_bad_body_a_400(gateway, start_envoy, a, b):
    envoy = start_envoy(gateway)
    assert envoy.post("/v1/completions", content="{").status_code == 400
    a.stop()
    b.stop()
    wait_until(lambda: not any(pod["healthy"] for pod in gateway.pods()))
    reply = envoy.post("/v1/completions", json={"prompt": [1]})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_healthy_pod")


def test_a_full_queue_is_a_429_and_a_held_client_may_leave(start_gateway, start_envoy, a):
    gateway = start_gateway(a.config, picker_port=0, max_held_requests=1)
    envoy, may_answer = start_envoy(gateway), asyncio.Event()

    async def slowly(request):
        await may_answer.wait()
        return await a.say_ok(request)

    def held():
        return gateway.get("/kv/v1/status").json()["held"]

    a.reply = slowly
    with ThreadPoolExecutor() as pool:
        first = pool.submit(served_by, envoy, [1] * 300_000)
        try:
            wait_until(lambda: a.running)
            second = pool.submit(served_by, envoy, [2] * 20_000, timeout=3)
            wait_until(held)
            reply = envoy.post("/v1/completions", json={"prompt": [3] * 20_000})
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert isinstance(second.exception(), httpx.TimeoutException)
            wait_until(lambda: not held())
        finally:
            a.call_soon(may_answer.set)
    assert (first.result(), len(a.requests)) == ("a", 1)


def test_a_mode_that_the_protocol_does_not_have_is_named(gateway, start_envoy):
    envoy = start_envoy(gateway, request_body_mode="BUFFERED")
    assert "FULL_DUPLEX_STREAMED" in envoy.post("/v1/completions", json={"prompt": [1]}).text


def test_prefill_is_handed_over_behind_envoy_too(enter, start_gateway, start_envoy, tmp_path):
    prefill, decode = handover_pods(enter, tmp_path, "prefill", "decode")
    envoy = start_envoy(start_gateway(prefill.config, decode.config, picker_port=0))
    reply = envoy.post("/v1/completions", json={"prompt": [5] * 500})
    assert (reply.status_code, reply.headers["x-kvfold-prefill-pod"]) == (200, prefill.name)
    assert (decode.transfers, decode.computed_alone) == (1, 0)


def test_a_key_that_the_pods_would_refuse_learns_nothing(start_gateway, start_envoy, a):
    need_key(a, "right")
    envoy = start_envoy(start_gateway(a.config, picker_port=0, drain_s=1, pod_api_key="right"))
    for headers in ({}, bearer("wrong")):
        reply = envoy.post("/v1/completions", json={"prompt": [1]}, headers=headers)
        assert (reply.status_code, "x-kvfold-hit-tokens" in reply.headers) == (401, False)
        assert envoy.get("/v1/models", headers=headers).status_code == 401
    assert a.requests == []
    assert envoy.get("/v1/models/m", headers=bearer("right")).json()["id"] == "m"
    assert served_by(envoy, [1], headers=bearer("right") | {"x-override-rid": "1"}) == "a"
    assert "x-override-rid" not in a.requests[0][0].headers


@pytest.mark.parametrize("reply", [answer(429), events(b'data: {"error": {"code": 500}}\n\n')])
def test_a_failing_pod_is_ejected_behind_envoy_too(gateway, start_envoy, a, b, reply):
    envoy, a.reply = start_envoy(gateway, response_body_mode="FULL_DUPLEX_STREAMED"), reply
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 4)
    for done in range(1, 5):
        envoy.post("/v1/completions", json={"prompt": prompt(4), "stream": True})
        gateway.decisions(done)
    assert (len(a.requests), len(b.requests)) == (3, 1)


def test_the_health_check_knows_the_protocols_names(gateway):
    port = gateway.get("/kv/v1/status").json()["picker_port"]
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for name in (
            b"",
            b"liveness",
            b"readiness",
            b"envoy.service.ext_proc.v3.ExternalProcessor",
        ):
            assert check(b"\n%c%b" % (len(name), name), timeout=10) == b"\x08\x01"  # SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(b"\n\x01x", timeout=10)


def test_a_pod_with_open_requests_is_probed_out_of_turn(
    start_gateway, start_envoy, stack, a, monkeypatch
):
    monkeypatch.setattr(prober, "PROBE_INTERVAL_S", 0.01)
    monkeypatch.setattr(prober.random, "randrange", lambda *_: 10**9)  # as in a huge fleet
    probed, a.reply = count_calls(a, "/health"), never_answer
    envoy = start_envoy(start_gateway(a.config, picker_port=0, drain_s=1))
    with send_and_stay(stack, envoy, {"prompt": [1]}):
        probed(20)
