"""Pods that pass /health and cannot serve. Each has the hit, so it would draw all the traffic."""

import asyncio
import itertools
import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp import web

from tests.ports import free_ports
from tests.proxying import (
    COMPLETION,
    answer,
    bearer,
    complete,
    cost,
    count_calls,
    events,
    hang_up,
    in_flight,
    need_key,
    never_answer,
    refusal,
    routed,
    send_and_stay,
    text_page,
)
from tests.servers import Client, gateway_process, wait_until
from tests.wire import prompt, stored, tokens

TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
ERROR = b'data: {"error": {"message": "x", "type": "InternalServerError", "code": 500}}\n\n'
CREATED = b'event: response.created\ndata: {"type":"response.created"}\n\n'
DONE = b"data: [DONE]\n\n"
ASLEEP = 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0.0\n'


def two_in_three():
    replies = itertools.cycle([answer(500), answer(500), answer(200)])
    return lambda request: next(replies)(request)


BAD_REPLIES = {
    "429": lambda: answer(429),
    "401": lambda: answer(401),
    "503": lambda: answer(503),
    "500 to two in three": two_in_three,
    "an error in the stream": lambda: events(ERROR, DONE),
    "an error after a pause": lambda: events(0.3, ERROR, DONE),
    "an error in pieces": lambda: events(ERROR[:12], 0.001, ERROR[12:], DONE),
    "an error after the role": lambda: events(ROLE, 0.001, ERROR, DONE),
    "anthropic's error": lambda: events(
        b'event: error\ndata: {"type":"error","error":{"type":"api_error"}}\n\n'
    ),
    "an abort": lambda: answer(200, b'{"choices": [{"finish_reason": "abort"}]}'),
    "an aborted message": lambda: events(
        b'event: message_start\ndata: {"type":"message_start","id":"aborted"}\n\n',
        0.001,
        b'event: message_delta\ndata: {"type":"message_delta","delta":{"stop_reason":null}}\n\n',
    ),
    "a whole aborted message": lambda: answer(
        200, b'{"type":"message","role":"assistant","content":"aborted","usage":{}}'
    ),
    "an aborted response": lambda: events(
        CREATED,
        0.001,
        b'data: {"type":"response.completed","response":{"object":"response",'
        b'"status":"completed","usage":{"output_tokens":0},"id":"aborted"}}\n\n',
    ),
    "a crash after the head": lambda: events(0.001, ConnectionError),
    "no reply": lambda: hang_up,
}


@pytest.fixture
def pods(start_pod):
    return [start_pod(name) for name in "abcd"]


@pytest.fixture
def start_fleet(start_gateway, pods):
    def start(count=4, **options):
        gateway = start_gateway(*(pod.config for pod in pods[:count]), **options)
        pods[0].publisher.wait_for_subscriber()
        pods[0].cache(gateway, 4)
        return gateway

    return start


@pytest.fixture
def quick_stalls(monkeypatch):
    for name, value in {
        "prober.PROBE_INTERVAL_S": 0.05,
        "progress.QUIET_S": 0.6,
        "progress.SUSPECT_S": 0.2,
        "progress.OVERDUE_S": 0.4,
        "stalls.TEST_S": 1.5,
    }.items():
        monkeypatch.setattr(f"kvfold.router.fleet.{name}", value)


def fails(client, **options):
    try:
        reply = client.post("/v1/completions", json=COMPLETION | {"stream": True}, **options)
    except httpx.TransportError:
        return True
    return reply.status_code != 200 or "error" in reply.text or "abort" in reply.text


def round_robin_failures(stack, pods, count):
    clients = itertools.cycle([stack.enter_context(Client(pod.url)) for pod in pods])
    return sum(fails(next(clients)) for _ in range(count))


def reached(pods):
    return [pod.name for pod in pods if pod.requests]


def best(gateway, ids=COMPLETION["prompt"]):
    return gateway.score(ids)["best"]


@pytest.mark.parametrize("way", BAD_REPLIES)
def test_one_bad_pod_of_four_fails_no_request_and_is_ejected(start_fleet, stack, pods, way):
    gateway, bad = start_fleet(), pods[0]
    bad.reply = BAD_REPLIES[way]()
    assert sum(fails(gateway) for _ in range(40)) == 0
    assert 3 <= len(bad.requests) < 20
    assert gateway.metric("pod_failures_total", pod="a") == gateway.metric("retries_total") >= 3
    assert gateway.metric("pod_ejections_total", pod="a") == gateway.metric("pod_ejections_total")
    assert gateway.metric("pod_ejections_total") > 0
    assert round_robin_failures(stack, pods, 12) > 0


@pytest.mark.parametrize("ending", [(ERROR, DONE), (ConnectionError,)])
def test_a_pod_that_fails_after_a_token_is_ejected_and_not_logged_as_serving(
    start_fleet, stack, pods, ending
):
    gateway = start_fleet()
    pods[0].reply = events(TOKEN, 0.02, *ending)
    failed = sum(fails(gateway) for _ in range(40))
    assert 3 <= failed < round_robin_failures(stack, pods, 40)
    assert gateway.metric("requests_total", status="502") == failed
    assert gateway.metric("requests_total", status="200") == 40 - failed
    assert gateway.decisions(40)[0]["error"] in ("broke_off", "failed_in_stream")
    assert gateway.pod("a")["problem"]


@pytest.mark.parametrize("status", [404, 500, 503])
def test_a_retry_is_not_drawn_to_another_bad_pod_that_looks_idle(start_fleet, pods, stack, status):
    for pod in pods:
        pod.reply = answer(status) if pod.name in "ab" else events(TOKEN, 3600)
    gateway, statuses = start_fleet(), []
    for number in range(60):
        client = send_and_stay(stack, gateway, {"prompt": tokens(8, 1000 * number), "stream": True})
        statuses.append(int(client.recv(12)[9:]))
    assert statuses.count(200) >= 59  # only the first can meet both before either has failed
    ejected = [gateway.metric("pod_ejections_total", pod=pod.name) > 0 for pod in pods]
    assert ejected == [status != 404] * 2 + [False] * 2


def test_the_word_error_in_a_reply_is_no_failure(start_fleet, pods):
    chunks = [{"choices": [{"text": text}], "error": None} for text in ("error", ERROR.decode())]
    chunks.append({"choices": [{"logprobs": {"top_logprobs": [{"error": -1.0, "abort": -2.0}]}}]})
    chunks.append({"type": "response.completed", "response": {"metadata": {"error": "mine"}}})
    echoed = {"object": "response", "metadata": {"finish_reason": "abort", "type": "error"}}
    chunks.append({"type": "response.completed", "response": echoed})
    chunks.append({"response": {"object": "response", "background": True, "status": "cancelled"}})
    pods[0].reply = events(*(b"data: %b\n\n" % json.dumps(each).encode() for each in chunks))
    gateway = start_fleet()
    assert {routed(complete(gateway, stream=True)) for _ in range(5)} == {("a", 64)}
    assert gateway.metric("pod_failures_total") == 0


def test_all_views_agree_on_an_ejected_pod_and_it_returns(start_fleet, pods, monkeypatch):
    monkeypatch.setattr("kvfold.router.fleet.outliers.EJECTION_S", 4)
    gateway, bad = start_fleet(), pods[0]
    bad.reply = answer(429)
    for _ in range(3):
        complete(gateway)
    entry = gateway.pod("a")
    assert (entry["healthy"], best(gateway) == "a") == (False, False)
    assert "ejected" in entry["problem"]
    assert "429" in entry["problem"]
    assert gateway.metric("pod_healthy", pod="a") == 0
    bad.reply = bad.say_ok
    wait_until(lambda: routed(complete(gateway)) == ("a", 64))
    entry = gateway.pod("a")
    assert (entry["healthy"], entry["problem"], best(gateway)) == (True, None, "a")


@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_what_fails_everywhere_ejects_nothing_and_uses_up_its_retries(start_fleet, pods, status):
    gateway = start_fleet()
    for pod in pods:
        pod.reply = answer(status, b'{"error":  "no"}')
    replies = {(each.status_code, each.content) for each in (complete(gateway) for _ in range(200))}
    assert replies == {(status, b'{"error":  "no"}')}
    assert sum(len(pod.requests) for pod in pods) < 1.6 * 200
    assert [entry["healthy"] for entry in gateway.pods()] == [True] * 4
    assert (gateway.pod("a")["problem"] is None) == (status == 401)


def test_a_request_that_breaks_its_streams_anywhere_ejects_half_at_most(start_fleet, pods):
    gateway = start_fleet()
    for pod in pods:
        pod.reply = events(TOKEN, 0.01, ERROR)
    for _ in range(40):
        assert complete(gateway, stream=True).status_code == 200
        assert sum(entry["healthy"] for entry in gateway.pods()) >= 2


def test_a_clients_own_error_in_a_stream_is_nobody_elses(start_fleet, pods):
    gateway = start_fleet()
    pods[0].reply = events(b'data: {"error": {"code": 400}}\n\n', DONE)
    assert {complete(gateway, stream=True).headers["x-kvfold-pod"] for _ in range(9)} == {"a"}
    assert (gateway.pod("a")["problem"], gateway.metric("requests_total", status="400")) == (
        None,
        9,
    )


@pytest.mark.parametrize("reply", [hang_up, answer(500), events(ERROR)])
def test_a_request_that_may_kill_pods_reaches_two_at_most(start_fleet, pods, reply):
    gateway = start_fleet()
    for pod in pods:
        pod.reply = reply
    assert fails(gateway)
    assert len(reached(pods)) == sum(len(pod.requests) for pod in pods) == 2


def test_a_pod_whose_key_differs_costs_no_request(start_gateway, pods):
    for pod in pods:
        need_key(pod, "old" if pod.name == "a" else "new")
    configs = [pod.config for pod in pods]
    gateway = start_gateway(configs[0] | {"api_key": "old"}, *configs[1:], pod_api_key="new")
    assert sum(fails(gateway, headers=bearer("old")) for _ in range(20)) == 0
    assert gateway.metric("pod_ejections_total") == 0  # a rare key says nothing against the rest
    assert sum(fails(gateway, headers=bearer("new")) for _ in range(40)) == 0
    assert gateway.metric("pod_ejections_total", pod="a") > 0


def test_a_key_that_half_the_pods_refuse_avoids_them_and_ejects_none(start_gateway, pods):
    for pod in pods:
        need_key(pod, "new", *["old"] * (pod.name in "cd"))
    gateway = start_gateway(*(pod.config for pod in pods), pod_api_key="new")
    assert sum(fails(gateway, headers=bearer("old")) for _ in range(30)) == 0
    assert len(pods[0].requests) + len(pods[1].requests) < 10
    assert gateway.metric("pod_ejections_total") == 0


def test_requests_with_no_key_go_to_the_pod_that_needs_none(start_gateway, a, b):
    need_key(a, "key")
    gateway = start_gateway(a.config, b.config, pod_api_key="key")
    assert ({routed(complete(gateway))[0] for _ in range(9)}, a.requests) == ({"b"}, [])


def test_a_key_that_one_pod_of_many_takes_goes_on_working(start_gateway, start_pod, monkeypatch):
    for name in ("ACCEPTED_S", "REFUSED_S"):
        monkeypatch.setattr(f"kvfold.router.auth.client_keys.{name}", 0)
    pods = [start_pod(name) for name in "abcdefgh"]
    for pod in pods:
        need_key(pod, "old", *["new"] * (pod.name == "a"))
    gateway = start_gateway(*(pod.config for pod in pods), pod_api_key="old")
    wait_until(lambda: not fails(gateway, headers=bearer("new")))
    assert sum(fails(gateway, headers=bearer("new")) for _ in range(30)) == 0


def test_a_stalled_engine_loses_its_traffic_at_the_defaults_and_gets_it_back(start_fleet, pods):
    gateway, bad = start_fleet(), pods[0]
    bad.reply = events(3600)
    with ThreadPoolExecutor(1) as patient:
        waiting = patient.submit(fails, gateway, timeout=90)
        abandoned = next(n for n in range(20) if not fails(gateway, timeout=5))
        assert abandoned <= 30 / 5
        assert not waiting.result()
    wait_until(lambda: "stalled" in gateway.pod("a")["problem"], 10)
    assert not gateway.pod("a")["healthy"]
    assert gateway.metric("pod_failures_total", pod="a", kind="stalled") > 0
    bad.reply = bad.say_ok
    wait_until(lambda: routed(complete(gateway)) == ("a", 64), 30)


@pytest.mark.usefixtures("quick_stalls")
@pytest.mark.parametrize("reply", [never_answer, events(*[b": keep-alive\n\n", 0.1] * 600)])
def test_a_stall_shows_though_every_client_leaves(start_fleet, pods, reply, stack):
    gateway, pods[0].reply = start_fleet(), reply
    with send_and_stay(stack, gateway, COMPLETION | {"stream": True}):
        wait_until(lambda: pods[0].running)
    wait_until(lambda: best(gateway) != "a")
    assert routed(complete(gateway))[0] != "a"


@pytest.mark.usefixtures("quick_stalls")
def test_a_stall_shows_though_its_only_stream_has_moved(start_fleet, pods, monkeypatch):
    monkeypatch.setattr("kvfold.router.fleet.progress.STUCK_S", 1)
    gateway, pods[0].reply = start_fleet(), never_answer
    assert not fails(gateway)
    wait_until(lambda: "stalled" in gateway.pod("a")["problem"])


@pytest.mark.usefixtures("quick_stalls")
def test_a_pod_that_cannot_be_tested_is_judged_by_the_clients_that_left(start_fleet, pods, stack):
    async def reply(request):
        is_ours = "authorization" not in request.headers
        return await (answer(401) if is_ours else never_answer)(request)

    gateway, pods[0].reply = start_fleet(), reply

    def leave():
        body = COMPLETION | {"max_tokens": 1}
        with send_and_stay(stack, gateway, body, headers=b"authorization: x\r\n"):
            time.sleep(0.7)
        return gateway.metric("pod_ejections_total", pod="a")

    wait_until(leave)


@pytest.mark.usefixtures("quick_stalls")
def test_the_only_pod_keeps_its_requests_through_a_stall(start_fleet, pods, stack):
    woken = asyncio.Event()

    async def reply(request):
        await woken.wait()
        return await pods[0].say_ok(request)

    gateway, pods[0].reply = start_fleet(1), reply
    first = send_and_stay(stack, gateway, COMPLETION)
    wait_until(lambda: "stalled" in (gateway.pod("a")["problem"] or ""))
    second = send_and_stay(stack, gateway, COMPLETION)
    wait_until(lambda: in_flight(gateway) == 2)
    pods[0].call_soon(woken.set)
    assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: gateway.pod("a")["problem"] is None)


@pytest.mark.usefixtures("quick_stalls")
@pytest.mark.parametrize("sign", ["its length", "its events", "its counter", "another answer"])
def test_a_long_wait_is_no_stall(start_fleet, pods, stack, sign):
    slow, counter = pods[0], itertools.count()
    ids = prompt(1000 if sign == "its length" else 16)

    async def reply(request):
        is_test = (await request.json())["prompt"] != ids
        if is_test and sign == "another answer":
            return await slow.say_ok(request)
        for block in range(4, 16) if sign == "its events" and not is_test else ():
            slow.publish(stored([block + 1], tokens(1, 1000 + 16 * block), parent=block))
            await asyncio.sleep(0.35)
        return await never_answer(request)

    if sign == "its counter":
        line = "vllm:generation_tokens_total {}\n"
        slow.pages["/metrics"] = lambda request: text_page(line.format(next(counter)))(request)
    gateway, slow.reply = start_fleet(), reply
    send_and_stay(stack, gateway, {"prompt": ids})
    wait_until(lambda: slow.running)
    count_calls(slow, "/health")(70)  # 3.5 s, where a stall takes 2.1
    assert (gateway.pod("a")["problem"], reached(pods)) == (None, ["a"])


@pytest.mark.usefixtures("quick_stalls")
def test_a_long_prompt_does_not_keep_new_requests_on_a_silent_engine(start_fleet, pods, stack):
    gateway, pods[0].reply = start_fleet(), never_answer
    send_and_stay(stack, gateway, {"prompt": prompt(2000), "stream": True})
    wait_until(lambda: pods[0].running)
    wait_until(lambda: "a" not in (best(gateway), best(gateway, prompt(2000))))
    assert routed(complete(gateway, prompt=prompt(2000)))[0] != "a"
    assert (gateway.pod("a")["in_flight"], gateway.pod("a")["problem"]) == (1, None)


@pytest.mark.usefixtures("quick_stalls")
@pytest.mark.parametrize("health_generate", [{}, 404], ids=["sglang", "vllm"])
def test_a_full_pod_with_no_metrics_keeps_its_long_replies(start_fleet, pods, health_generate):
    async def reply(request):
        await asyncio.sleep(4)  # where a stall takes 2.1 s
        return await pods[0].say_ok(request)

    pods[0].pages["/health_generate"] = health_generate
    gateway, pods[0].reply = start_fleet(), reply
    assert routed(complete(gateway, max_tokens=500)) == ("a", 64)
    assert (gateway.metric("pod_failures_total") == 0) == (health_generate == {})


@pytest.mark.usefixtures("quick_stalls")
def test_a_stalled_embedding_pod_hands_its_requests_on(start_gateway, a, b):
    def embedding(reply):
        return lambda request: (reply if "embeddings" in request.path else answer(404))(request)

    a.reply, b.reply = embedding(never_answer), embedding(b.say_ok)
    gateway = start_gateway(a.config, b.config)
    for _ in range(2):
        assert routed(gateway.post("/v1/embeddings", json={"input": "x"}))[0] == "b"
    assert "stalled" in gateway.pod("a")["problem"]


@pytest.mark.usefixtures("quick_stalls")
@pytest.mark.parametrize("clients", ["wait", "give up", "are impatient", "give up in a queue"])
def test_a_pod_that_hangs_only_some_requests(start_fleet, pods, stack, monkeypatch, clients):
    """It passes every test, and counts tokens."""

    async def reply(request):
        return await (bad.say_ok if b'"Hi"' in await request.read() else never_answer)(request)

    async def metrics(request):
        page = f"vllm:num_requests_waiting {bad.running * ('queue' in clients)}\n"
        return web.Response(text=f"{page}vllm:generation_tokens_total {next(counter)}\n")

    bad, counter = pods[0], itertools.count()
    bad.pages["/metrics"] = metrics
    monkeypatch.setattr("kvfold.router.fleet.progress.STUCK_S", 0.5 if clients == "wait" else 60)
    monkeypatch.setattr("kvfold.router.fleet.progress.SUSPECT_S", 5)
    if clients == "are impatient":
        monkeypatch.setattr("kvfold.router.fleet.progress.OVERDUE_S", 60)
    gateway, bad.reply = start_fleet(), reply
    count_calls(bad, "/metrics")(2)
    for _ in range(3):
        assert fails(gateway, timeout=30 if clients == "wait" else 1) == (clients != "wait")
    wait_until(lambda: not in_flight(gateway))
    assert gateway.metric("pod_ejections_total") == (clients in ("wait", "give up"))


def test_a_pod_that_falls_asleep_hands_its_requests_on_until_it_wakes(start_fleet, pods, stack):
    sleeper = pods[0]
    sleeper.pages["/metrics"] = text_page("")
    gateway, sleeper.reply = start_fleet(), events(3600)
    client = send_and_stay(stack, gateway, COMPLETION | {"stream": True})
    wait_until(lambda: sleeper.running)
    sleeper.pages["/metrics"] = text_page(ASLEEP)
    assert b"x-kvfold-pod: a" not in (head := client.recv(4096))
    assert head.startswith(b"HTTP/1.1 200")
    assert (sum(fails(gateway) for _ in range(9)), len(sleeper.requests)) == (0, 1)
    assert (gateway.pod("a")["problem"], best(gateway) == "a") == ("its engine is asleep", False)
    sleeper.pages["/metrics"], sleeper.reply = text_page(ASLEEP.replace("0.0", "1")), sleeper.say_ok
    wait_until(lambda: routed(complete(gateway)) == ("a", 64))


@pytest.mark.parametrize("way", ["plain", "background", "keep-alive"])
def test_a_response_can_still_move_during_its_prefill(start_gateway, a, b, way):
    calls = itertools.count()
    opening = [CREATED, 0.001, b": keep-alive\n\n"] if way == "keep-alive" else [CREATED]

    async def reply(request):
        return await (events(CREATED, TOKEN) if next(calls) else events(*opening, 1, ERROR))(
            request
        )

    a.reply = b.reply = reply
    body = {"input": "Hi", "stream": True, "background": way == "background"}
    reply = start_gateway(a.config, b.config).post("/v1/responses", json=body)
    assert reply.content.count(CREATED) == 1
    assert reply.content.endswith(TOKEN if way == "plain" else ERROR)


@pytest.mark.parametrize("max_hold_s", [30, 0])
def test_requests_that_a_pod_displaces_wait_for_room_on_another(start_fleet, pods, max_hold_s):
    sleeper, other = pods[:2]
    sleeper.pages["/metrics"], sleeper.reply = text_page(""), never_answer
    gateway = start_fleet(2, max_hold_s=max_hold_s)
    other.reply = answer(503)
    with ThreadPoolExecutor(1) as client:
        has_failed = client.submit(fails, gateway, timeout=60)
        wait_until(lambda: sleeper.running)
        sleeper.pages["/metrics"] = text_page(ASLEEP)
        wait_until(lambda: len(other.requests) > 2 or has_failed.done())
        assert complete(gateway).status_code == 503  # a new request is told at once
        other.reply = other.say_ok
        assert has_failed.result() == (max_hold_s == 0)


def test_a_request_with_no_attempt_left_does_not_hang_on_a_sleeping_pod(start_fleet, pods, stack):
    replies = iter([answer(429), answer(429), never_answer])
    for pod in pods:
        pod.pages["/metrics"], pod.reply = text_page(""), lambda request: next(replies)(request)
    client = send_and_stay(stack, start_fleet(), COMPLETION)
    wait_until(lambda: len(reached(pods)) == 3)
    sleeper = wait_until(lambda: next((pod for pod in pods if pod.running), None))
    sleeper.pages["/metrics"] = text_page(ASLEEP)
    assert (client.recv(12), len(reached(pods))) == (b"HTTP/1.1 502", 3)


def test_a_fleet_that_is_asleep_is_not_ready(start_gateway, a):
    a.pages["/metrics"] = text_page(ASLEEP)
    gateway = start_gateway(a.config)
    wait_until(lambda: gateway.get("/ready").status_code == 503)
    assert (refusal(complete(gateway)), a.requests) == (503, [])


def test_a_metrics_page_that_fails_does_not_wake_a_pod(start_gateway, a):
    a.pages["/metrics"] = text_page(ASLEEP)
    gateway = start_gateway(a.config)
    wait_until(lambda: not gateway.pod("a")["healthy"])
    a.pages["/metrics"] = answer(500)
    count_calls(a, "/metrics")(1)
    count_calls(a, "/health")(1)
    assert gateway.pod("a")["problem"] == "its engine is asleep"


def test_an_adapter_that_one_pod_has_unloaded_is_served_by_another(start_gateway, a, b):
    for pod in (a, b):
        pod.pages["/v1/models"] = {"data": [{"id": "m"}, {"id": "sql", "parent": "m"}]}
    gateway = start_gateway(a.config, b.config)
    a.pages["/v1/models"], a.reply = {"data": [{"id": "m"}]}, answer(404)
    assert {routed(complete(gateway, model="sql"))[0] for _ in range(15)} == {"b"}
    assert a.requests
    assert (gateway.pod("a")["healthy"], gateway.metric("pod_ejections_total")) == (True, 0)


@pytest.fixture
def unequal(start_gateway, a, b):
    for pod, length in ((a, 2048), (b, 32768)):
        pod.pages["/v1/models"] = {"data": [{"id": "m", "max_model_len": length}]}
    return start_gateway(a.config, b.config)


@pytest.mark.parametrize("fields", [{"prompt": prompt(250)}, {"max_tokens": 2000}])
def test_a_request_goes_only_where_it_fits(unequal, fields):
    assert {routed(complete(unequal, **fields))[0] for _ in range(6)} == {"b"}
    assert unequal.post("/kv/v1/score", json=COMPLETION | fields).json()["best"] == "b"
    assert routed(complete(unequal, prompt=[1], max_tokens=2047))[0] == "a"


def test_text_of_unknown_length_gets_a_second_try_where_there_is_more_room(unequal, a, b):
    a.reply = answer(400)
    assert {routed(complete(unequal, prompt=f"{n} word " * 2000))[0] for n in range(20)} == {"b"}
    assert (bool(a.requests), unequal.metric("pod_ejections_total")) == (True, 0)


def test_a_clients_invalid_requests_use_up_nobodys_retries(unequal, a, b):
    a.reply = b.reply = answer(400)
    for number in range(60):
        complete(unequal, prompt=f"{number} invalid")
    b.reply = b.say_ok
    assert {routed(complete(unequal, prompt=f"{n} word " * 2000))[0] for n in range(20)} == {"b"}


def test_what_fits_nowhere_gets_the_roomiest_pods_own_refusal(unequal, a, b):
    b.reply = answer(400, b"32768")
    assert (complete(unequal, prompt=prompt(2100)).text, a.requests) == ("32768", [])


def test_every_engine_of_a_data_parallel_pod_with_no_events_is_read(start_gateway, a, b):
    del a.pages["/kv_event_sources"]
    waiting = 'vllm:num_requests_waiting{{engine="{}"}} {}\n'
    a.pages["/metrics"] = text_page(waiting.format(0, 0) + waiting.format(1, 200))
    gateway = start_gateway(a.config, b.config)
    wait_until(lambda: best(gateway, [1]) == "b")
    assert {routed(complete(gateway, prompt=[n]))[0] for n in range(20)} == {"b"}
    assert cost(gateway, "b")["backlog"] == 0


@pytest.mark.parametrize("failure", [answer(500), events(ERROR, DONE)])
def test_a_failed_transfer_is_tried_again_without_the_hand_over(start_gateway, a, b, failure):
    async def decode(request):
        is_handed_over = "kv_transfer_params" in await request.json()
        return await (failure if is_handed_over else b.say_ok)(request)

    a.reply, b.reply = answer(200, b'{"kv_transfer_params": {"id": 1}}'), decode
    gateway = start_gateway(a.config | {"role": "prefill"}, b.config | {"role": "decode"})
    reply = complete(gateway, prompt=prompt(20), stream=True)
    assert (reply.json(), "x-kvfold-prefill-pod" in reply.headers) == ({"from": "b"}, False)
    assert [b"kv_transfer_params" in body for _, body in b.requests] == [True, False]
    assert gateway.metric("pod_failures_total", pod="b", kind="handover") == 1


def test_a_pod_with_no_url_is_not_healthy_before_it_has_connected(start_gateway, a):
    absent = {"name": "z", "model": "m", "events": f"tcp://127.0.0.1:{free_ports(1)[0]}"}
    (added,) = start_gateway(a.config).post("/kv/v1/pods", json=absent).json()["pods"]
    assert added["healthy"] is False


def test_a_pod_with_no_url_is_not_best_once_its_publisher_has_gone(start_gateway, a, b, restart):
    configs = [{"name": p.name, "model": "m", "events": p.publisher.events} for p in (a, b)]
    gateway = start_gateway(*configs)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 4)
    assert best(gateway) == "a"
    a.publisher.close()
    wait_until(lambda: best(gateway) == "b")
    assert (gateway.pod("a")["healthy"], "publisher" in gateway.pod("a")["problem"]) == (
        False,
        True,
    )
    restart(a)
    wait_until(lambda: gateway.pod("a")["healthy"])


def test_a_gateway_that_is_out_of_descriptors_blames_no_pod(tmp_path, stack, a, b):
    async def once(request):
        return web.Response(headers={"connection": "close"})

    a.reply = b.reply = a.pages["/health"] = b.pages["/health"] = once
    flags = [f"--pod={pod.url}" for pod in (a, b)]
    kept = httpx.Limits(keepalive_expiry=None)  # it could not accept another connection
    gateway, process = stack.enter_context(gateway_process(tmp_path / "log", *flags, limits=kept))
    assert complete(gateway).status_code == 200
    assert gateway.metric("pod_healthy") == 2  # and all that this imports is loaded
    limits = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
    pids = [process.pid, *gateway.get("/kv/v1/status").json().get("workers", {}).get("pids", [])]
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    refused = wait_until(lambda: (r := complete(gateway)).status_code != 200 and r)
    assert (refusal(refused), "open files" in refused.text) == (503, True)
    time.sleep(3)  # for health checks to fail too
    assert [(pod["healthy"], pod["problem"]) for pod in gateway.pods()] == [(True, None)] * 2
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert complete(gateway).status_code == 200
