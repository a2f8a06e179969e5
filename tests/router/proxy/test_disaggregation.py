"""Prefill on one pod, and decode on another."""

import asyncio
import json

import httpx
import pytest
from aiohttp import web

from kvfold.decoder.log import read_log
from kvfold.replay.report.analysis import analyse
from tests.disaggregated import handover_pods
from tests.servers import wait_until
from tests.wire import prompt

LONG = [5, 6, 7] * 200
PARAMS = '{"do_remote_prefill": true, "x": 1.0e0}'


@pytest.fixture
def fleet(enter, start_gateway, tmp_path):
    pods = handover_pods(enter, tmp_path, "prefill1", "prefill2", "decode1", "decode2")
    gateway = start_gateway(*(pod.config for pod in pods), tokenizer=str(tmp_path))
    wait_until(lambda: gateway.get("/ready").is_success)
    return gateway, pods


@pytest.fixture
def pair(start_gateway, a, b):
    """`a` prefills."""

    async def prefill(request):
        return web.Response(text=f'{{"id": "resp_p", "kv_transfer_params": {PARAMS}}}')

    a.reply = prefill
    configs = a.config | {"role": "prefill"}, b.config | {"role": "decode"}
    return lambda **options: start_gateway(*configs, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_is_prefilled_on_one_pod_and_decoded_on_another(fleet, stream):
    gateway, pods = fleet
    body = {"messages": [{"role": "user", "content": "one " * 400}], "stream": stream}
    body |= {"max_completion_tokens": 9, "min_tokens": 5, "kv_transfer_params": {"forged": 1}}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    reply = gateway.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    assert '"completion_tokens": 9' in reply.text
    assert (reply.headers["x-kvfold-prefill-pod"], reply.headers["x-kvfold-pod"]) == (
        "prefill1",
        "decode1",
    )
    assert [(pod.prefills, pod.transfers) for pod in pods] == [(1, 0), (0, 0), (0, 1), (0, 0)]
    assert (gateway.decisions(1)[0]["ttft_s"] is not None) == stream
    assert gateway.metric("remote_prefills_total", outcome="handed_over") == 1
    assert gateway.metric("pod_in_flight") == 0


def test_the_prefill_pod_is_chosen_by_cache_and_the_decode_pod_by_load(fleet):
    gateway, pods = fleet
    for turn in range(4):
        ids = LONG + [9 + turn] * 300
        gateway.complete(ids, model="sim")
        wait_until(lambda: len(gateway.hits(ids, model="sim")) >= 2)  # noqa: B023
    assert [pod.prefills + pod.transfers for pod in pods] == [4, 0, 2, 2]
    hits = [(each["predicted_tokens"], each["delivered_tokens"]) for each in gateway.decisions(4)]
    assert hits == [(0, 0), *[(592, 592)] * 3]


def test_a_report_counts_a_request_once(enter, run_gateway, tmp_path):
    pods, log = handover_pods(enter, tmp_path, "prefill1", "decode1"), tmp_path / "events.jsonl"
    with run_gateway(*(pod.config for pod in pods), tokenizer=str(tmp_path), record=log) as gateway:
        wait_until(lambda: gateway.get("/ready").is_success)
        for turn in range(2):
            gateway.complete(LONG + [9 + turn] * 300, model="sim")
        gateway.decisions(2)
    assert [(pod.prefills, pod.transfers) for pod in pods] == [(2, 0), (0, 2)]
    found = analyse(read_log(log))
    assert (found.requests, found.prompt_tokens, found.hit, found.evicted) == (2, 1800, 592, 0)


def test_a_prompt_with_little_to_compute_goes_straight_to_decode(fleet):
    gateway, pods = fleet
    gateway.complete(LONG[:100], model="sim")
    home, _ = gateway.complete(LONG[::-1], model="sim")
    wait_until(lambda: gateway.hits(LONG[::-1], model="sim").get(home))
    assert gateway.complete(LONG[::-1] + [9] * 50, model="sim") == (home, 592)
    assert [sum(getattr(pod, n) for pod in pods) for n in ("prefills", "computed_alone")] == [1, 2]


@pytest.mark.parametrize("more", [{"n": 2}, {"echo": True}, {"prompt": [prompt(20), prompt(21)]}])
def test_what_one_hand_over_cannot_carry_goes_straight_to_decode(pair, a, b, more):
    pair().post("/v1/completions", json={"prompt": prompt(20)} | more).raise_for_status()
    assert (len(a.requests), len(b.requests)) == (0, 1)


def test_the_decode_pod_gets_the_clients_bytes_and_the_params_as_they_came(pair, a, b):
    body = b'{"prompt":  %b, "temperature": 0.50 }\n' % json.dumps(prompt(20)).encode()
    pair().post("/v1/completions", content=body, headers={"Authorization": "Bearer k"})
    assert b.requests[0][1] == body[:-2] + b',"kv_transfer_params":%b}' % PARAMS.encode()
    assert [pod.requests[0][0].headers["Authorization"] for pod in (a, b)] == ["Bearer k"] * 2


def test_a_prefill_stores_no_response(pair, a):
    pair().post("/v1/responses", json={"input": "word " * 400, "max_output_tokens": 50})
    asked = json.loads(a.requests[0][1])
    assert (asked["max_output_tokens"], asked["store"], "max_tokens" in asked) == (1, False, False)


@pytest.mark.parametrize("fault", ["500", "400", "no params", "junk", "hangs", "dead"])
def test_when_prefill_fails_the_decode_pod_does_it_all(pair, a, b, fault):
    async def fail(request):
        await asyncio.sleep(30 if fault == "hangs" else 0)
        text = "junk" if fault == "junk" else '{"kv_transfer_params": null}'
        return web.Response(status=int(fault) if fault.isdigit() else 200, text=text)

    gateway, a.reply = pair(reply_timeout_s=2), fail
    if fault == "dead":
        a.stop()
    for _ in range(5):
        assert gateway.complete(prompt(20)) == ("b", 0)
    assert all(b"kv_transfer_params" not in body for _, body in b.requests)
    assert len(a.requests) < 5 or fault in ("400", "hangs")  # it is passed over
    assert gateway.decisions(5)[0]["error"] == "prefill_failed"
    assert gateway.metric("pod_in_flight") == 0


def test_a_client_that_leaves_during_prefill_stops_it(pair, a, b):
    gateway, a.reply = pair(), lambda request: asyncio.sleep(30)
    with pytest.raises(httpx.TimeoutException):
        gateway.post("/v1/completions", json={"prompt": prompt(20)}, timeout=1)
    wait_until(lambda: a.running == gateway.metric("pod_in_flight") == 0)
    assert (gateway.decisions(1)[0]["status"], b.requests) == (499, [])


def test_a_prefill_pod_never_decodes(pair, a, b):
    gateway = pair()
    gateway.post("/v1/embeddings", json={"input": "x"}).raise_for_status()
    gateway.delete("/kv/v1/pods/b")
    assert gateway.post("/v1/completions", json={"prompt": prompt(20)}).status_code == 503
    assert (a.requests, gateway.get("/ready").status_code) == ([], 503)


def test_a_body_is_refused_or_served_however_deep(pair):
    gateway, head = pair(), b'{"prompt": %b, "x": ' % json.dumps(prompt(20)).encode()
    bodies = (head + b"[" * depth + b"]" * depth + b"}" for depth in range(970, 1000))
    assert {gateway.post("/v1/completions", content=x).status_code for x in bodies} <= {200, 400}
